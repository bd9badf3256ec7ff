"""Finding and decoding images and video."""
