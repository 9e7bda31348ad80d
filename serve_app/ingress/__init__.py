"""The Ingress deployment, which assembles the routes and the services behind them."""
