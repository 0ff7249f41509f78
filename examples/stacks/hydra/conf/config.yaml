defaults:
  - model: mlp
  - _self_

width: 2048
data:
  path: ???
  features: 16
  classes: 10
