# Every policy in an eighth of the dense cache's bytes. eval/reproduce.sh makes the files named here, and gives the text.
model: HuggingFaceTB/SmolLM2-135M-Instruct
task: [kl, passcode]
length: 2048
last: 1024
limit: [kl=10, passcode=6]
memory: [12MB]
bits: [16]
prompt_length: 64
against: [mlp]
batch_size: 10
policy:
  - mlp=runs/table/mlp
  - mlstm=runs/table/mlstm
  - dms=runs/table/dms
  - triattention=triattention:calibration=runs/table/queries.safetensors
  - streaming
  - recency
  - h2o
  - tova
  - snapkv
  - rkv
  - vase
  - oracle
