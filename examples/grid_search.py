"""scikit-learn's grid search on a mesh, through joblib. Every agent needs scikit-learn.

Run it as it is for a temporary local agent, or with BAGFLOW_CONNECT=HOST:PORT for a mesh.
"""

import joblib
from sklearn.datasets import load_digits
from sklearn.model_selection import GridSearchCV
from sklearn.svm import SVC

import bagflow.joblib  # noqa: F401  (registers the backend)


def search(n_jobs: int) -> GridSearchCV:
    images, digits = load_digits(return_X_y=True)
    grid = {"C": [1, 10], "gamma": [0.0001, 0.001]}
    return GridSearchCV(SVC(), grid, cv=3, n_jobs=n_jobs).fit(images, digits)


def main() -> GridSearchCV:
    with joblib.parallel_config(backend="bagflow"):
        fitted = search(n_jobs=-1)
    print(f"best: {fitted.best_params_}, with an accuracy of {fitted.best_score_:.3f}")
    return fitted


if __name__ == "__main__":
    main()
