"""Under "auto" in an elastic group, members step and send at their own pace."""
