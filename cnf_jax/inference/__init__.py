"""Model specifications, trained models and prediction."""
