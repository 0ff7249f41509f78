# A production config. The tests read only `model`, and shrink it with `overrides`.
model:
  _target_: small_models.gpt.GPT
  layers: 24
  width: 1024
  heads: 4
  vocab: 256
  context: 64
steps: 100000
