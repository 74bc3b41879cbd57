# SmolLM2-135M-Instruct on a generated English task, on a CPU: all five arms and the paper's preset.
# docs/experiment.md has the results, the run time and the limitations.
#
#   cerl compare --config recipes/smollm2-cpu.yaml --output-dir runs/smollm2

model: HuggingFaceTB/SmolLM2-135M-Instruct
device: cpu
arms: warm_start,long_sft,grpo,grpo_erased,cerl,paper
note: >-
  The dependence is planted: the warm start imitates states that keep each count half of the time.

data: task:relay
difficulty: 3
limit: 4000
eval_limit: 400
# Replace the longer default texts, to reduce the prompt tokens in every step.
system_prompt: Think.
instruction: ""

# A demonstration thought has two sums in 20 to 26 tokens; the answer needs three sums.
max_thought_tokens: 26
max_state_tokens: 24
max_rounds: 3
skip_state: "After step {round}, go on.\n"

sft_steps: 200
long_sft_steps: 100
sft_batch_size: 4
sft_learning_rate: 2e-4

# The other RL arms sample as many tokens as these steps of CERL do.
max_steps: 160
batch_size: 4
num_generations: 2
replay_size: 1
learning_rate: 1e-5
