FROM python:3.12-slim
RUN pip install --no-cache-dir vllm-router==0.1.17
COPY router.py /router.py
CMD ["python3", "/router.py"]
