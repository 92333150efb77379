# Dependencies only: the entry points import histoflow from the project's folder.
name: histoflow
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pip
  - pip:
      - annotated-types==0.9.0
      - filelock==4.7.0
      - h5py==3.16.0
      - imagecodecs==2026.3.6
      - matplotlib==3.11.2
      - mlflow==3.19.0
      - numpy==2.4.6
      - openpyxl==3.1.5
      - openslide-bin==4.0.1.2
      - openslide-python==1.4.7
      - optuna==5.1.0
      - pandas==3.1.2
      - pillow==13.0.0
      - pydantic==2.14.4
      - pydicom==3.0.2
      - pyyaml==6.0.5
      - requests==2.34.2
      - rich==15.0.0
      - safetensors==0.8.0
      - scipy==1.17.1
      - simplejpeg==1.9.0
      - sqlalchemy==2.1.10
      - tifffile==2026.3.3
      - timm==1.0.32
      - torch==2.14.1
      - torchvision==0.29.1
