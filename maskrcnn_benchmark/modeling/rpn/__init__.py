"""Dense heads, which score anchors on every feature map."""
