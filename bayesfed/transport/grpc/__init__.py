"""A transport over one gRPC stream a site."""
