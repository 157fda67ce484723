"""`pumice detect`: finds objects with a YOLO model, in an image file or for Frigate."""
