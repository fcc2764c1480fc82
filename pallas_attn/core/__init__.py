"""The values that every layer passes around. Nothing here knows how attention is computed."""
