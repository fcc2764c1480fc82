"""Checkpoints in the format of Hugging Face, on its Hub or in a folder."""
