"""Running a trained model on images in memory."""
