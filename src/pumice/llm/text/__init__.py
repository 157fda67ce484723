"""From conversations and text to token ids, and back."""
