"""`toolrl serve --model`: a trained model on the endpoint that its agent trained through."""
