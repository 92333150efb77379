-- Optuna gets a database and an account of its own: its migrations and MLflow's break each other, and everyone who
-- trains holds its password.
\getenv optuna_password OPTUNA_PASSWORD
CREATE ROLE optuna LOGIN PASSWORD :'optuna_password';
CREATE DATABASE optuna OWNER optuna;
CREATE DATABASE mlflow;
CREATE DATABASE auth;
REVOKE ALL ON DATABASE mlflow, auth FROM PUBLIC;
