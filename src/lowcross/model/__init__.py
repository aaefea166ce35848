"""A trained model, its report and its folder."""
