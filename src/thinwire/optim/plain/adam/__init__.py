"""What LAMB and AdamFP16 share."""
