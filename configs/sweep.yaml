# yaml-language-server: $schema=config.schema.json
# sbitool sweep configs/sweep.yaml --out runs/sweep
prior:
  infection_rate: loguniform(0.5, 5)
  recovery_rate: loguniform(0.1, 2)
  first_cases: loguniform(0.1, 10)
  dispersion: loguniform(1, 100)
simulator:
  function: sbitool.examples.outbreak:simulate
  arrays: numpy
  budget: 5000
observed: [3, 8, 26, 76, 225, 298, 258, 233, 189, 128, 68, 29, 14, 4]
sweep:
  trials: 20
  space:
    training.learning_rate: loguniform(1e-4, 1e-2)
    estimator.num_transforms: integer(2, 6)
    estimator.hidden_features: [32, 64, 128]
