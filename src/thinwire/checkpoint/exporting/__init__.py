"""`export`: a model as an ordinary Hugging Face folder."""
