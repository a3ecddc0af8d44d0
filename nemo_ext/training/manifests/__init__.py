"""Reading manifests and cuts, and checking tarred sets and Shars against them."""
