"""From a folder of pictures to cached latents and embeddings."""
