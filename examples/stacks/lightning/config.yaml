seed_everything: 42
trainer:
  max_epochs: 90
model:
  class_path: classifier.Classifier
  init_args:
    features: 16
    width: 2048
    classes: 10
