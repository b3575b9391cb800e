# Trains on a split of BFCL: each task brings its own tools, and sometimes no call is right.
# Data by the Gorilla team, UC Berkeley (Apache 2.0). A figure from training on it is no leaderboard score.
model: HuggingFaceTB/SmolLM2-135M-Instruct

env:
  system: Call a tool if one fits. If none does, say so.
  tasks:
    bfcl: # the answers are found in possible_answer/, beside these
      - https://raw.githubusercontent.com/ShishirPatil/gorilla/6ea57973c7a6097fd7c5915698c54c17c5b1b6c8/berkeley-function-call-leaderboard/bfcl_eval/data/BFCL_v4_simple_python.json
      - https://raw.githubusercontent.com/ShishirPatil/gorilla/6ea57973c7a6097fd7c5915698c54c17c5b1b6c8/berkeley-function-call-leaderboard/bfcl_eval/data/BFCL_v4_multiple.json
      - https://raw.githubusercontent.com/ShishirPatil/gorilla/6ea57973c7a6097fd7c5915698c54c17c5b1b6c8/berkeley-function-call-leaderboard/bfcl_eval/data/BFCL_v4_parallel.json
      - https://raw.githubusercontent.com/ShishirPatil/gorilla/6ea57973c7a6097fd7c5915698c54c17c5b1b6c8/berkeley-function-call-leaderboard/bfcl_eval/data/BFCL_v4_irrelevance.json
  holdout: 0.2
  examples:
    - prompt: Who wrote the novel Middlemarch?
      tools:
        - name: currency.convert
          description: Convert money to another currency.
          parameters:
            type: object
            properties:
              amount: {type: number, description: The amount.}
              target: {type: string, description: The currency.}
            required: [amount, target]
      answer: No tool fits.
    - prompt: Will it rain in Oslo during the next 3 days?
      tools:
        - name: meteo.get_outlook
          description: Get the weather forecast.
          parameters:
            type: object
            properties:
              city_name: {type: string, description: The city.}
              period: {type: integer, description: The number of days.}
            required: [city_name, period]
      calls: [{name: meteo.get_outlook, arguments: {city_name: Oslo, period: 3}}]
    - prompt: Find the volume of a box that is 4 cm long, 7 cm wide and 2.5 cm high.
      tools:
        - name: compute_cuboid_size
          description: Calculate the volume of a box.
          parameters:
            type: object
            properties:
              length: {type: number, description: The length.}
              breadth: {type: number, description: The width.}
              height: {type: number, description: The height.}
            required: [length, breadth, height]
      calls: [{name: compute_cuboid_size, arguments: {length: 4, breadth: 7, height: 2.5}}]
    - prompt: Who coached Leeds United in 1972?
      tools:
        - name: sports_db.find_staff
          description: Look up who worked for a team.
          parameters:
            type: object
            properties:
              club: {type: string, description: The name of the team.}
              season: {type: integer, description: The year.}
            required: [club, season]
      calls: [{name: sports_db.find_staff, arguments: {club: Leeds United, season: 1972}}]
  max_turns: 1
  check: call_match # all or nothing as the check, and with partial credit as a reward
  rewards:
    outcome: [call_match]

# At 1.0 a model this small seldom copies a long tool name right, and there is nothing to reward.
generation: {max_new_tokens: 96, temperature: 0.6}

train: {steps: 100}
