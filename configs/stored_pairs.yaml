# yaml-language-server: $schema=config.schema.json
# Tensors saved with torch.save, no prior, and every setting given by hand.
# python configs/make_pairs.py writes a pairs.pt to try it on.
data:
  theta: pairs.pt:theta
  x: pairs.pt:x
observed: [0.5, -0.5, 1.0]
estimator:
  model: nsf
  hidden_features: 100
  num_transforms: 6
  num_bins: 10
training:
  show_train_summary: true
  num_atoms: 10
  validation_fraction: 0.15
  training_batch_size: 1500
  learning_rate: 1e-3
  stop_after_epochs: 30
device: auto
