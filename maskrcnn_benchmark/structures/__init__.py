"""What images, boxes, masks and keypoints travel in."""
