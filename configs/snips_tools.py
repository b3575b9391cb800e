"""The seven intents of SNIPS as tools. Each slot is an argument. Nothing runs: the tasks check the call itself."""


def add_to_playlist(
    playlist: str = "", playlist_owner: str = "", music_item: str = "", artist: str = "", entity_name: str = ""
) -> str:
    """Add a song, album or artist to a playlist."""
    return "Added."


def book_restaurant(
    restaurant_type: str = "",
    restaurant_name: str = "",
    party_size_number: str = "",
    party_size_description: str = "",
    time_range: str = "",
    city: str = "",
    state: str = "",
    country: str = "",
    poi: str = "",
    spatial_relation: str = "",
    served_dish: str = "",
    cuisine: str = "",
    sort: str = "",
    facility: str = "",
) -> str:
    """Book a table at a restaurant."""
    return "Booked."


def get_weather(
    time_range: str = "",
    city: str = "",
    state: str = "",
    country: str = "",
    geographic_poi: str = "",
    current_location: str = "",
    spatial_relation: str = "",
    condition_temperature: str = "",
    condition_description: str = "",
) -> str:
    """Get the weather forecast for a place and time."""
    return "Sunny."


def play_music(
    artist: str = "",
    track: str = "",
    album: str = "",
    playlist: str = "",
    genre: str = "",
    music_item: str = "",
    year: str = "",
    sort: str = "",
    service: str = "",
) -> str:
    """Play music."""
    return "Playing."


def rate_book(
    object_name: str = "",
    object_type: str = "",
    object_select: str = "",
    object_part_of_series_type: str = "",
    rating_value: str = "",
    best_rating: str = "",
    rating_unit: str = "",
) -> str:
    """Give a book a rating."""
    return "Rated."


def search_creative_work(object_name: str = "", object_type: str = "") -> str:
    """Find a creative work, such as a book, a song, a show or a game."""
    return "Found."


def search_screening_event(
    movie_name: str = "",
    movie_type: str = "",
    object_type: str = "",
    location_name: str = "",
    object_location_type: str = "",
    spatial_relation: str = "",
    time_range: str = "",
) -> str:
    """Find when and where a film is showing."""
    return "Found."
