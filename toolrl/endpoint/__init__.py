"""OpenAI's Chat Completions and Responses APIs, served to agents in training and to anyone afterwards."""
