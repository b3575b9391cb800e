# Teaches a 135M model the calls of SNIPS from a reward of 0 or 1, with three examples a tool and no imitation of labels.
# The sentences are by crowd workers for Snips (CC0), in the split of monologg/JointBERT (Apache 2.0).
model: HuggingFaceTB/SmolLM2-135M-Instruct

env:
  tasks:
    generator: convert_snips.py:tasks
    options: {folder: &folder "https://raw.githubusercontent.com/monologg/JointBERT/00324f60/data/snips", split: train}
    count: 13084
    calls: calls
  eval_tasks:
    generator: convert_snips.py:tasks
    options: {folder: *folder, split: test}
    calls: calls
  tools: [snips_tools.py]
  tool_prompt: names
  rewards:
    outcome: [{type: call_match, partial: false}] # only this reads the labels
  examples: # model-written
    - prompt: add dana reyes to my road trip playlist
      calls: [{name: add_to_playlist, arguments: {artist: dana reyes, playlist_owner: my, playlist: road trip}}]
    - prompt: put this song on quiet mornings
      calls: [{name: add_to_playlist, arguments: {music_item: song, playlist: quiet mornings}}]
    - prompt: add paper lanterns to the playlist indie mix
      calls: [{name: add_to_playlist, arguments: {entity_name: paper lanterns, playlist: indie mix}}]
    - prompt: book a restaurant for 4 in salem oregon
      calls: [{name: book_restaurant, arguments: {restaurant_type: restaurant, party_size_number: "4", city: salem, state: oregon}}]
    - prompt: reserve the blue fig for me and my aunt at noon
      calls: [{name: book_restaurant, arguments: {restaurant_name: the blue fig, party_size_description: me and my aunt, time_range: noon}}]
    - prompt: book the best pub that serves dumplings in peru
      calls: [{name: book_restaurant, arguments: {sort: best, restaurant_type: pub, served_dish: dumplings, country: peru}}]
    - prompt: what is the weather in dover ohio next week
      calls: [{name: get_weather, arguments: {city: dover, state: ohio, time_range: next week}}]
    - prompt: will it be cold here at 6 pm
      calls: [{name: get_weather, arguments: {condition_temperature: cold, current_location: here, time_range: 6 pm}}]
    - prompt: will it snow in norway
      calls: [{name: get_weather, arguments: {condition_description: snow, country: norway}}]
    - prompt: play a song by ian cole on spotify
      calls: [{name: play_music, arguments: {music_item: song, artist: ian cole, service: spotify}}]
    - prompt: play the newest track from 1994
      calls: [{name: play_music, arguments: {sort: newest, music_item: track, year: "1994"}}]
    - prompt: i want to hear glass river by lee marsh
      calls: [{name: play_music, arguments: {track: glass river, artist: lee marsh}}]
    - prompt: rate the salt road 4 out of 6 stars
      calls: [{name: rate_book, arguments: {object_name: the salt road, rating_value: "4", best_rating: "6", rating_unit: stars}}]
    - prompt: give this essay two points
      calls: [{name: rate_book, arguments: {object_select: this, object_type: essay, rating_value: two, rating_unit: points}}]
    - prompt: rate the current saga a 3
      calls: [{name: rate_book, arguments: {object_select: current, object_part_of_series_type: saga, rating_value: "3"}}]
    - prompt: find the tv show harbour lights
      calls: [{name: search_creative_work, arguments: {object_type: tv show, object_name: harbour lights}}]
    - prompt: look up a painting called the last orchard
      calls: [{name: search_creative_work, arguments: {object_type: painting, object_name: the last orchard}}]
    - prompt: where can i buy winter in the hills
      calls: [{name: search_creative_work, arguments: {object_name: winter in the hills}}]
    - prompt: is iron meadow playing at the nearest cinema
      calls: [{name: search_screening_event, arguments: {movie_name: iron meadow, spatial_relation: nearest, object_location_type: cinema}}]
    - prompt: show the movie schedule at star theatres
      calls: [{name: search_screening_event, arguments: {object_type: movie schedule, location_name: star theatres}}]
    - prompt: what films are nearby at 9 pm
      calls: [{name: search_screening_event, arguments: {movie_type: films, spatial_relation: nearby, time_range: 9 pm}}]

generation: {max_new_tokens: 128}

train: {minutes: 30}
eval: {tasks: 700}
