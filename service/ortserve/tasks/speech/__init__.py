"""The two kinds of model behind the task speech-recognition."""
