# Teaches a 135M model to use a calculator, in a few minutes on a laptop CPU.
model: HuggingFaceTB/SmolLM2-135M-Instruct

env:
  system: Answer with a number.
  tasks: {generator: arithmetic, count: 2500}
  tools: [calculator]
  # Shown to some episodes during training, never in evaluation. Their results come from the real tool.
  examples:
    - prompt: Add 5120 and 786.
      calls: [{name: calculator, arguments: {expression: 5120+786}}]
      answer: "5906"
    - prompt: What is 314 times 2093?
      calls: [{name: calculator, arguments: {expression: 314*2093}}]
      answer: "657202"
    - prompt: Decrease 7448 by 659.
      calls: [{name: calculator, arguments: {expression: 7448-659}}]
      answer: "6789"
    - prompt: Divide 98376 by 4099.
      calls: [{name: calculator, arguments: {expression: 98376/4099}}]
      answer: "24"
  max_turns: 2
  check: exact_match
  rewards:
    turn:
      - {type: result_has_answer, weight: 0.5}
    outcome:
      - {type: exact_match, weight: 1.0}

generation: {max_new_tokens: 48}

train:
  steps: 44
  tasks_per_step: 4
  group_size: 8
  learning_rate: 5e-5

eval: {tasks: 200}
