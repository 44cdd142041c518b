"""Input subscriptions, and the queue that passes their frames to the worker thread."""
