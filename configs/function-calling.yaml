# Trains on a split of BFCL: each task brings its own tools, and sometimes no call is right.
# Data by the Gorilla team, UC Berkeley (Apache 2.0). A figure from training on it is no leaderboard score.
model: HuggingFaceTB/SmolLM2-135M-Instruct

env:
  system: Call a tool if one fits. If none does, say so.
  tasks:
    bfcl: # the answers are found in possible_answer/, beside these
      - https://raw.githubusercontent.com/ShishirPatil/gorilla/main/berkeley-function-call-leaderboard/bfcl_eval/data/BFCL_v4_simple_python.json
      - https://raw.githubusercontent.com/ShishirPatil/gorilla/main/berkeley-function-call-leaderboard/bfcl_eval/data/BFCL_v4_multiple.json
      - https://raw.githubusercontent.com/ShishirPatil/gorilla/main/berkeley-function-call-leaderboard/bfcl_eval/data/BFCL_v4_parallel.json
      - https://raw.githubusercontent.com/ShishirPatil/gorilla/main/berkeley-function-call-leaderboard/bfcl_eval/data/BFCL_v4_irrelevance.json
  holdout: 0.2
  examples:
    - prompt: What is the weather in Oslo for the next 3 days?
      tools:
        - name: weather.forecast
          description: Get the weather forecast.
          parameters:
            type: object
            properties: {city: {type: string, description: The city.}, days: {type: integer, description: How many days.}}
            required: [city, days]
      calls: [{name: weather.forecast, arguments: {city: Oslo, days: 3}}]
    - prompt: Who wrote the novel Middlemarch?
      tools:
        - name: convert_currency
          description: Convert money between currencies.
          parameters:
            type: object
            properties: {amount: {type: number, description: The amount.}, to: {type: string, description: The currency.}}
            required: [amount, to]
      answer: No tool fits.
    - prompt: Find the volume of a box that is 4 long, 7 wide and 2 high.
      tools:
        - name: box_volume
          description: Calculate the volume of a box.
          parameters:
            type: object
            properties: {length: {type: integer}, width: {type: integer}, height: {type: integer}}
            required: [length, width, height]
      calls: [{name: box_volume, arguments: {length: 4, width: 7, height: 2}}]
  max_turns: 1
  check: call_match # all or nothing as the check, and with partial credit as a reward
  rewards:
    outcome: [call_match]

generation: {max_new_tokens: 96}

train: {steps: 50}
