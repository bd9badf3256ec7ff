"""Finding and decoding images and video.

A decoder (`photos`, `tiff`, `video`) gives a `page.Page`: one picture, as its file holds it.
`images` makes bytes of any page, by one rule each for orientation, channels and intensities.
`frames` does so for every page of a stack and every frame of a video.
"""
