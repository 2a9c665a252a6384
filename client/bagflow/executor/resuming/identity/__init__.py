"""What makes two calls the same: digests of values, code and packages that are equal in every process."""
