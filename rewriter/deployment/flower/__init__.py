"""What ties a deployment to Flower. Nothing else imports it."""
