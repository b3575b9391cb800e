# Teaches a 135M model to turn spoken requests into calls to seven functions (SNIPS).
# The sentences are by crowd workers for Snips (CC0), in the split of monologg/JointBERT (Apache 2.0).
model: HuggingFaceTB/SmolLM2-135M-Instruct

env:
  tasks:
    generator: convert_snips.py:tasks
    options: {folder: "https://raw.githubusercontent.com/monologg/JointBERT/00324f60/data/snips", split: train}
    count: 13084
    calls: calls
  eval_tasks:
    generator: convert_snips.py:tasks
    options: {folder: "https://raw.githubusercontent.com/monologg/JointBERT/00324f60/data/snips", split: test}
    calls: calls
  tools: [snips_tools.py]
  tool_prompt: names

generation: {max_new_tokens: 128}

warm_start: true
train: {minutes: 90}
eval: {tasks: 700}
