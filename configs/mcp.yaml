# Teaches a 135M model to look up stock on an MCP server. It needs the `tools` extra.
model: HuggingFaceTB/SmolLM2-135M-Instruct

env:
  system: Answer with a number.
  tasks: {generator: warehouse.py:tasks, count: 2500}
  tools:
    - type: mcp
      command: python warehouse.py # or `url:`, for streamable HTTP
      allow: [stock, write_off]
      modes: {write_off: deny} # the server marks it as destructive, so it must have a mode
  examples:
    - prompt: How many G512 do we have?
      calls: [{name: stock, arguments: {part: G512}}]
      answer: "249"
    - prompt: Look up the stock of part H7730.
      calls: [{name: stock, arguments: {part: H7730}}]
      answer: "860"
    - prompt: Units of K94 on hand?
      calls: [{name: stock, arguments: {part: K94}}]
      answer: "116"
  max_turns: 2
  rewards:
    turn:
      - {type: result_has_answer, weight: 0.5}
    outcome: [exact_match]

generation: {max_new_tokens: 40}

train: {steps: 30}

eval: {tasks: 200}
