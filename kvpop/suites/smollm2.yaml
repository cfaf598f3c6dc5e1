# Every policy at 75% and 88% compression. eval/reproduce.sh makes the files named here, and gives the text.
model: HuggingFaceTB/SmolLM2-135M-Instruct
task: [kl, passcode]
length: 512
limit: [kl=20, passcode=50]
budget: [128, 64]
window: 16
# The chat template's opening: whole questions do not fit 64 slots.
protect_prompt: 24
batch_size: 10
policy:
  - mlp=runs/table/mlp
  - mlstm=runs/table/mlstm
  - dms=runs/table/dms-128
  - dms=runs/table/dms-64
  - triattention=triattention:calibration=runs/table/queries.safetensors
  - streaming
  - recency
  - h2o
  - tova
  - snapkv
  - rkv
  - vase
  - oracle
