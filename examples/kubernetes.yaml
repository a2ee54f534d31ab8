# Three replicas that share a PostgreSQL state. They need an image from the Dockerfile, a claim `silvergrace-store` that
# holds <name>/<version>.pt, and a Secret `silvergrace` with the three keys below.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: silvergrace
spec:
  replicas: 3
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1} # a surge would wait for a spare GPU
  selector:
    matchLabels: {app: silvergrace}
  template:
    metadata:
      labels: {app: silvergrace}
    spec:
      terminationGracePeriodSeconds: 60 # the sleep below, and the host's 30 seconds for calls under way
      automountServiceAccountToken: false
      containers:
        - name: host
          image: silvergrace:local
          args: [serve, /store, --host, 0.0.0.0, --state, "postgresql://silvergrace@postgres/silvergrace"]
          env:
            - name: SILVERGRACE_INFERENCE_TOKEN
              valueFrom:
                secretKeyRef: {name: silvergrace, key: inference-token}
            - name: SILVERGRACE_MANAGEMENT_TOKEN
              valueFrom:
                secretKeyRef: {name: silvergrace, key: management-token}
            - name: PGPASSWORD
              valueFrom:
                secretKeyRef: {name: silvergrace, key: database-password}
          ports:
            - {name: inference, containerPort: 8080}
            - {name: management, containerPort: 8081}
            - {name: metrics, containerPort: 8082}
          startupProbe: # 15 minutes to load, compile and catch up
            httpGet: {path: /v2/health/ready, port: inference}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 180
          readinessProbe: # fails while a worker restarts, or the database has been out of touch for too long
            httpGet: {path: /v2/health/ready, port: inference}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 2
          livenessProbe: # passes in both cases, which the host gets over by itself
            httpGet: {path: /v2/health/live, port: inference}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop: # the host stops listening at SIGTERM, so the Service must drop it first
              sleep: {seconds: 10}
          resources:
            requests: {cpu: "8", memory: 16Gi}
            limits: {memory: 16Gi, nvidia.com/gpu: 1} # the memory that the host's processes share counts here
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: store, mountPath: /store, readOnly: true}
            - {name: scratch, mountPath: /tmp}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: store
          persistentVolumeClaim: {claimName: silvergrace-store, readOnly: true}
        - name: scratch
          emptyDir: {}
        - name: shared-memory # only NCCL, between shards, needs more there than a container's usual 64 MB
          emptyDir: {medium: Memory, sizeLimit: 1Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: silvergrace
spec:
  selector: {app: silvergrace}
  ports:
    - {name: inference, port: 8080, targetPort: inference}
    - {name: management, port: 8081, targetPort: management} # any replica takes a change
