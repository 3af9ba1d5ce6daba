"""Reading and retracing jaxprs."""
