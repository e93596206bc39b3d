# yaml-language-server: $schema=config.schema.json
# A program in any language, started once for each simulation, and a file of several observations.
prior:
  speed: uniform(5, 30)
  angle: uniform(10, 80)
simulator:
  command: awk -f throw.awk -v speed={speed} -v angle={angle} -v seed={seed}
  budget: 2000
  timeout: 60
  retries: 1
observed: throws.csv
workers: 2
