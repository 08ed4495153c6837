"""Pictures, pixel format conversion, and the standard file formats: JPEG, MP4 and Y4M."""
