# yaml-language-server: $schema=config.schema.json
# The demo's outbreak: five rounds of simulation, spent on the one observation.
prior:
  infection_rate: loguniform(0.5, 5)
  recovery_rate: loguniform(0.1, 2)
  first_cases: loguniform(0.1, 10)
  dispersion: loguniform(1, 100)
simulator:
  function: sbitool.examples.outbreak:simulate
  arrays: numpy
  budget: 10000
# Boys in bed on 14 days, out of 763 (British Medical Journal, 4 March 1978).
observed: [3, 8, 26, 76, 225, 298, 258, 233, 189, 128, 68, 29, 14, 4]
rounds: 5
