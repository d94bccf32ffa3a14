"""The steps around the attention itself in the compressed attention of DeepSeek-V4."""
