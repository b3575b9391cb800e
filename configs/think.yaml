# The quickstart with a scratchpad. A thought leaves the context once it is acted on, and is still trained.
model: HuggingFaceTB/SmolLM2-135M-Instruct

env:
  system: Think, use the calculator, then answer with a number.
  tasks: {generator: arithmetic, count: 2500}
  tools: [think, calculator]
  examples:
    - prompt: Add 5120 and 786.
      calls:
        - {name: think, arguments: {thought: I need a sum.}}
        - {name: calculator, arguments: {expression: 5120+786}}
      answer: "5906"
    - prompt: What is 314 times 2093?
      calls:
        - {name: think, arguments: {thought: I need a product.}}
        - {name: calculator, arguments: {expression: 314*2093}}
      answer: "657202"
    - prompt: Decrease 7448 by 659.
      calls:
        - {name: think, arguments: {thought: I need a difference.}}
        - {name: calculator, arguments: {expression: 7448-659}}
      answer: "6789"
  max_turns: 3
  rewards:
    turn:
      - {type: result_has_answer, weight: 0.5}
    outcome: [exact_match]

generation: {max_new_tokens: 48, max_thinking_tokens: 36, history: drop}

train: {steps: 30}

eval: {tasks: 200}
