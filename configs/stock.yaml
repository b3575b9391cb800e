# A task that needs thinking: running totals, learned from references that think before each call.
# Without thinking:  --set env.tools=[] --set env.tasks.options.think=false
model: HuggingFaceTB/SmolLM2-135M-Instruct

env:
  system: Record each shelf's count.
  tasks: {generator: stock.py:tasks, count: 400, reference: solution}
  eval_tasks: {generator: stock.py:tasks, count: 200, seed: 1}
  tools: [think]
  world: stock.py:Stocktaking
  tool_prompt: compact
  max_turns: 4

generation: {max_new_tokens: 80, history: drop}

warm_start: {epochs: 1}
train: {steps: 0}
eval: {tasks: 200}
