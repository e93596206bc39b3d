# yaml-language-server: $schema=config.schema.json
# Run it with: sbitool run config.yaml --out results
# Paths are relative to this file.

# What you believe of each parameter before the data. There are also normal, lognormal,
# halfnormal, gamma, beta, exponential, integer and categorical.
prior:
  amplitude: uniform(1, 10)
  rate: loguniform(0.05, 2)

simulator:
  function: model.py:simulate
  arrays: numpy     # or torch
  batched: true     # false hands the function one row at a time
  budget: 3000      # the most simulations to run
# For an outside program, write in place of function, arrays and batched:
#   command: ./model --amplitude {amplitude} --rate {rate} --seed {seed}
# For finished simulations, write in place of simulator:
# data: {theta: parameters.csv, x: outputs.csv}

# One observation, or a file with one per row. This one was made with amplitude 5 and rate 0.4.
observed: [5.03, 3.33, 2.37, 1.53, 0.90, 0.75, 0.71, 0.49]

# 1 spends the budget on the prior, and the posterior then serves any observation.
# Remove the line to spend it in rounds on your one observation, which is more accurate.
rounds: 1

# What is left out is chosen from the data.
# estimator: {model: nsf, hidden_features: 100}
# training: {training_batch_size: 256, learning_rate: 1e-3}
# sweep: {trials: 20, space: {training.learning_rate: "loguniform(1e-4, 1e-2)"}}

workers: 1          # processes that run the simulator
seed: 0
device: auto        # or cpu, cuda, mps
