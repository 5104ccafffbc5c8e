"""Share scikit-learn's breast cancer table among the sites' folders, unless any holds a file."""

import sys
from pathlib import Path

folders = sorted(path for path in Path(sys.argv[1]).iterdir() if path.is_dir())
if not any(any(folder.iterdir()) for folder in folders):
    from sklearn.datasets import load_breast_cancer

    data = load_breast_cancer(as_frame=True)
    table = data.data.assign(diagnosis=data.target_names[data.target])
    for number, folder in enumerate(folders):
        table[number :: len(folders)].to_csv(folder / "table.csv", index=False)
