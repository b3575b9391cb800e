# Teaches a 135M model to use a calculator, on a laptop CPU.
model: HuggingFaceTB/SmolLM2-135M-Instruct

env:
  system: Answer with a number.
  tasks: {generator: arithmetic, count: 2500, options: {wordings: varied}}
  tools: [calculator]
  # Used in training until the model can do without, and never in evaluation. Their results come from the real tool.
  examples:
    - prompt: Add 5120 and 786.
      calls: [{name: calculator, arguments: {expression: 5120+786}}]
      answer: "5906"
    - prompt: A box has 314 trays of 2093 beads. How many beads is that?
      calls: [{name: calculator, arguments: {expression: 314*2093}}]
      answer: "657202"
    - prompt: Take 659 off 7448.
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
  # Many tasks in small groups: once the call is learned, what is left to learn is the wordings.
  tasks_per_step: 12
  group_size: 3

eval: {tasks: 200}
