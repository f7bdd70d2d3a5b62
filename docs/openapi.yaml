openapi: 3.1.0
info:
  title: Millrace
  version: '1'
  description: The HTTP routes of the event broker. Each port serves its own share of them at /openapi.json.
  license: {name: Apache-2.0, identifier: Apache-2.0}
security: [{}, {bearer: []}, {basic: []}, {query: []}]
paths:
  /events/publish:
    post:
      tags: [events]
      operationId: publish
      summary: Store an event. With ce-* headers, the body is its data
      parameters: [{$ref: '#/components/parameters/topic'}]
      requestBody:
        required: true
        content:
          application/json: {schema: {$ref: '#/components/schemas/Event'}}
          application/cloudevents+json: {schema: {$ref: '#/components/schemas/Event'}}
          application/cloudevents-batch+json: {schema: {type: array, items: {$ref: '#/components/schemas/Event'}}}
      responses:
        '202':
          description: Accepted
          content: {application/json: {schema: {$ref: '#/components/schemas/Receipt'}}}
        default: {$ref: '#/components/responses/Refusal'}
  /events/publish-batch:
    post:
      tags: [events]
      operationId: publishBatch
      summary: Store all of these events or none
      parameters: [{$ref: '#/components/parameters/topic'}]
      requestBody:
        required: true
        content: {application/json: {schema: {type: array, items: {$ref: '#/components/schemas/Event'}}}}
      responses:
        '202':
          description: Accepted
          content: {application/json: {schema: {$ref: '#/components/schemas/Receipt'}}}
        default: {$ref: '#/components/responses/Refusal'}
  /events/request:
    post:
      tags: [events]
      operationId: request
      summary: Publish an event, and wait for the reply
      parameters:
      - {$ref: '#/components/parameters/topic'}
      - name: timeoutMs
        in: query
        schema: {type: integer, minimum: 0, maximum: 3600000, default: 30000}
      requestBody:
        required: true
        content:
          application/json: {schema: {$ref: '#/components/schemas/Event'}}
          application/cloudevents+json: {schema: {$ref: '#/components/schemas/Event'}}
      responses:
        '200':
          description: OK
          content: {application/cloudevents+json: {schema: {$ref: '#/components/schemas/Event'}}}
        default: {$ref: '#/components/responses/Refusal'}
  /events/reply:
    post:
      tags: [events]
      operationId: reply
      summary: Answer a request. A bare event carries emcorrelationid
      requestBody:
        required: true
        content:
          application/json:
            schema: {anyOf: [{$ref: '#/components/schemas/Reply'}, {$ref: '#/components/schemas/Event'}]}
      responses:
        '200':
          description: OK
          content:
            application/json: {schema: {type: object, required: [status], properties: {status: {const: ok}}}}
        '202':
          description: Accepted
          content:
            application/json: {schema: {type: object, required: [status], properties: {status: {const: ok}}}}
        default: {$ref: '#/components/responses/Refusal'}
  /events/subscribe:
    post:
      tags: [subscriptions]
      operationId: subscribe
      summary: Make or update a subscription
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: '#/components/schemas/Subscription'}}}
      responses:
        '200':
          description: OK
          content:
            application/json:
              schema:
                type: object
                required: [subscriptionId, instanceUrl]
                properties: {subscriptionId: {type: string}, instanceUrl: {type: string}}
        default: {$ref: '#/components/responses/Refusal'}
  /events/unsubscribe:
    post:
      tags: [subscriptions]
      operationId: unsubscribe
      summary: Remove one of a client's subscriptions, or all
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: '#/components/schemas/Unsubscription'}}}
      responses:
        '200':
          description: OK
          content:
            application/json: {schema: {type: object, required: [removed], properties: {removed: {type: boolean}}}}
        default: {$ref: '#/components/responses/Refusal'}
  /events/poll:
    get:
      tags: [subscriptions]
      operationId: poll
      summary: Wait for deliveries
      parameters:
      - {$ref: '#/components/parameters/clientId'}
      - {$ref: '#/components/parameters/pollMax'}
      - {$ref: '#/components/parameters/pollTimeout'}
      responses:
        '200':
          description: OK
          content:
            application/json: {schema: {type: array, items: {$ref: '#/components/schemas/Delivery'}}}
        default: {$ref: '#/components/responses/Refusal'}
  /events/stream:
    get:
      tags: [subscriptions]
      operationId: stream
      summary: Have deliveries pushed
      parameters: [{$ref: '#/components/parameters/clientId'}]
      responses:
        '101': {description: A WebSocket}
        '200': {description: OK, content: {text/event-stream: {schema: {$ref: '#/components/schemas/ServerSentEvent'}}}}
        default: {$ref: '#/components/responses/Refusal'}
  /events/ack:
    post:
      tags: [subscriptions]
      operationId: ack
      summary: Settle deliveries
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: '#/components/schemas/Ack'}}}
      responses:
        '200':
          description: OK
          content:
            application/json:
              schema:
                type: object
                required: [status]
                properties: {status: {const: acked}, count: {type: integer}}
        default: {$ref: '#/components/responses/Refusal'}
  /events/nack:
    post:
      tags: [subscriptions]
      operationId: nack
      summary: Give a delivery back
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: '#/components/schemas/Nack'}}}
      responses:
        '200':
          description: OK
          content:
            application/json: {schema: {type: object, required: [status], properties: {status: {const: nacked}}}}
        default: {$ref: '#/components/responses/Refusal'}
  /events/extend:
    post:
      tags: [subscriptions]
      operationId: extend
      summary: Ask for more time for a delivery
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: '#/components/schemas/Extend'}}}
      responses:
        '200':
          description: OK
          content:
            application/json: {schema: {type: object, required: [status], properties: {status: {const: extended}}}}
        default: {$ref: '#/components/responses/Refusal'}
  /feed:
    get:
      tags: [feeds]
      operationId: feed
      summary: Follow events without acks
      parameters:
      - {$ref: '#/components/parameters/topics'}
      - {$ref: '#/components/parameters/subject'}
      - {$ref: '#/components/parameters/filter'}
      - {$ref: '#/components/parameters/partial'}
      - {$ref: '#/components/parameters/subjects'}
      - {$ref: '#/components/parameters/fields'}
      - {$ref: '#/components/parameters/snapshot'}
      - {$ref: '#/components/parameters/history'}
      - {$ref: '#/components/parameters/cursor'}
      - {$ref: '#/components/parameters/conflate'}
      - {$ref: '#/components/parameters/delta'}
      - {$ref: '#/components/parameters/batches'}
      - {$ref: '#/components/parameters/interval'}
      - {$ref: '#/components/parameters/heartbeat'}
      responses:
        '101': {description: A WebSocket}
        '200': {description: OK, content: {text/event-stream: {schema: {$ref: '#/components/schemas/ServerSentEvent'}}}}
        default: {$ref: '#/components/responses/Refusal'}
  /snapshot:
    get:
      tags: [feeds]
      operationId: snapshot
      summary: The newest event of each subject
      parameters:
      - {$ref: '#/components/parameters/topics'}
      - {$ref: '#/components/parameters/subject'}
      - {$ref: '#/components/parameters/filter'}
      - {$ref: '#/components/parameters/partial'}
      - {$ref: '#/components/parameters/subjects'}
      - {$ref: '#/components/parameters/fields'}
      responses:
        '200':
          description: OK
          content:
            application/json:
              schema:
                type: object
                required: [events, cursor]
                properties:
                  events: {type: array, items: {$ref: '#/components/schemas/Event'}}
                  cursor: {type: string}
        default: {$ref: '#/components/responses/Refusal'}
  /ws:
    get:
      tags: [feeds]
      operationId: multiplex
      summary: The WebSocket that /asyncapi.json describes
      responses: {'101': {description: A WebSocket}, default: {$ref: '#/components/responses/Refusal'}}
  /native:
    get:
      tags: [feeds]
      operationId: native
      summary: 'The native protocol, with `Upgrade: millrace`'
      responses: {'101': {description: A stream of binary frames}, default: {$ref: '#/components/responses/Refusal'}}
  /events/lite/create:
    post:
      tags: [lite topics]
      operationId: createLite
      summary: Prepare a lite topic
      parameters: [{$ref: '#/components/parameters/topic'}, {$ref: '#/components/parameters/lite'}]
      responses:
        '200':
          description: OK
          content:
            application/json: {schema: {type: object, required: [status], properties: {status: {const: created}}}}
        default: {$ref: '#/components/responses/Refusal'}
  /events/lite/publish:
    post:
      tags: [lite topics]
      operationId: publishLite
      summary: Append an event
      parameters: [{$ref: '#/components/parameters/topic'}, {$ref: '#/components/parameters/lite'}]
      requestBody:
        required: true
        content:
          application/json: {schema: {$ref: '#/components/schemas/Event'}}
          application/cloudevents+json: {schema: {$ref: '#/components/schemas/Event'}}
      responses:
        '202':
          description: Accepted
          content:
            application/json: {schema: {type: object, required: [status], properties: {status: {const: accepted}}}}
        default: {$ref: '#/components/responses/Refusal'}
  /events/lite/publish-bytes:
    post:
      tags: [lite topics]
      operationId: publishFrame
      summary: Append a frame
      parameters: [{$ref: '#/components/parameters/topic'}, {$ref: '#/components/parameters/lite'}]
      requestBody:
        required: true
        content: {application/octet-stream: {schema: {type: string, format: binary}}}
      responses:
        '202':
          description: Accepted
          content:
            application/json: {schema: {type: object, required: [status], properties: {status: {const: accepted}}}}
        default: {$ref: '#/components/responses/Refusal'}
  /events/lite/poll:
    get:
      tags: [lite topics]
      operationId: pollLite
      summary: Take entries as events
      parameters:
      - {$ref: '#/components/parameters/topic'}
      - {$ref: '#/components/parameters/lite'}
      - {$ref: '#/components/parameters/pollMax'}
      - {$ref: '#/components/parameters/pollTimeout'}
      responses:
        '200':
          description: OK
          content: {application/json: {schema: {type: array, items: {$ref: '#/components/schemas/Event'}}}}
        default: {$ref: '#/components/responses/Refusal'}
  /events/lite/poll-bytes:
    get:
      tags: [lite topics]
      operationId: pollFrames
      summary: Take entries as frames in base64
      parameters:
      - {$ref: '#/components/parameters/topic'}
      - {$ref: '#/components/parameters/lite'}
      - {$ref: '#/components/parameters/pollMax'}
      - {$ref: '#/components/parameters/pollTimeout'}
      responses:
        '200':
          description: OK
          content: {application/json: {schema: {type: array, items: {type: string}}}}
        default: {$ref: '#/components/responses/Refusal'}
  /agent/register:
    post:
      tags: [agents]
      operationId: registerAgent
      summary: Announce an agent
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              required: [agentId]
              properties:
                agentId: {$ref: '#/components/schemas/Name'}
                capabilities: {type: array, items: {type: string}}
                capacity: {type: integer, minimum: 0, maximum: 2147483647, default: 100}
      responses:
        '200':
          description: OK
          content:
            application/json:
              schema:
                type: object
                required: [parent, clientParent]
                properties: {parent: {type: string}, clientParent: {type: string}}
        default: {$ref: '#/components/responses/Refusal'}
  /agent/ready:
    post:
      tags: [agents]
      operationId: agentReady
      summary: Offer it for sessions
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: '#/components/schemas/Agent'}}}
      responses:
        '200':
          description: OK
          content:
            application/json: {schema: {type: object, required: [status], properties: {status: {const: ok}}}}
        default: {$ref: '#/components/responses/Refusal'}
  /agent/heartbeat:
    post:
      tags: [agents]
      operationId: agentHeartbeat
      summary: Keep it live
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              required: [agentId]
              properties:
                agentId: {$ref: '#/components/schemas/Name'}
                activeSessions: {type: integer, minimum: 0, maximum: 2147483647}
      responses:
        '200':
          description: OK
          content:
            application/json: {schema: {type: object, required: [status], properties: {status: {const: ok}}}}
        default: {$ref: '#/components/responses/Refusal'}
  /agent/unregister:
    post:
      tags: [agents]
      operationId: unregisterAgent
      summary: Remove it
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: '#/components/schemas/Agent'}}}
      responses:
        '200':
          description: OK
          content:
            application/json: {schema: {type: object, required: [status], properties: {status: {const: ok}}}}
        default: {$ref: '#/components/responses/Refusal'}
  /session/open:
    post:
      tags: [agents]
      operationId: openSession
      summary: Find an agent for a client
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              required: [clientId]
              properties: {clientId: {$ref: '#/components/schemas/Name'}, model: {type: string}}
      responses:
        '200':
          description: OK
          content:
            application/json:
              schema:
                type: object
                required: [sessionId, agentId, instanceUrl]
                properties: {sessionId: {type: string}, agentId: {type: string}, instanceUrl: {type: string}}
        default: {$ref: '#/components/responses/Refusal'}
  /session/recommend:
    get:
      tags: [agents]
      operationId: recommend
      summary: Name an instance to use
      responses:
        '200':
          description: OK
          content:
            application/json:
              schema: {type: object, required: [instanceUrl], properties: {instanceUrl: {type: string}}}
        default: {$ref: '#/components/responses/Refusal'}
  /session/close/{id}:
    post:
      tags: [agents]
      operationId: closeSession
      summary: End a session
      parameters: [{$ref: '#/components/parameters/id'}]
      responses:
        '200':
          description: OK
          content:
            application/json: {schema: {type: object, required: [status], properties: {status: {const: ok}}}}
        default: {$ref: '#/components/responses/Refusal'}
  /session/stream/{id}:
    post:
      tags: [agents]
      operationId: turn
      summary: Send a prompt, and stream the answer
      parameters: [{$ref: '#/components/parameters/id'}]
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              required: [prompt]
              properties: {prompt: {type: string}, model: {type: string}, timeoutMs: {type: integer}}
      responses:
        '200': {description: OK, content: {text/event-stream: {schema: {$ref: '#/components/schemas/ServerSentEvent'}}}}
        default: {$ref: '#/components/responses/Refusal'}
  /session/publish/{id}:
    post:
      tags: [agents]
      operationId: publishChunk
      summary: Append a chunk, without an agent
      parameters: [{$ref: '#/components/parameters/id'}]
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: '#/components/schemas/Chunk'}}}
      responses:
        '201':
          description: Stored
          content:
            application/json: {schema: {type: object, required: [status], properties: {status: {const: published}}}}
        default: {$ref: '#/components/responses/Refusal'}
  /session/subscribe/{id}:
    get:
      tags: [agents]
      operationId: subscribeToChunks
      summary: Stream those chunks
      parameters: [{$ref: '#/components/parameters/id'}]
      responses:
        '200': {description: OK, content: {text/event-stream: {schema: {$ref: '#/components/schemas/ServerSentEvent'}}}}
        default: {$ref: '#/components/responses/Refusal'}
  /eventmesh/publish:
    post:
      tags: [old clients]
      operationId: oldPublish
      summary: Publish one message or several
      requestBody:
        required: true
        content:
          application/json:
            schema:
              anyOf:
              - {$ref: '#/components/schemas/OldMessage'}
              - {$ref: '#/components/schemas/Event'}
              - type: array
                items:
                  anyOf: [{$ref: '#/components/schemas/OldMessage'}, {$ref: '#/components/schemas/Event'}]
      responses:
        '200':
          description: OK
          content: {application/json: {schema: {$ref: '#/components/schemas/OldAnswer'}}}
        default: {$ref: '#/components/responses/Refusal'}
  /eventmesh/subscribe:
    post:
      tags: [old clients]
      operationId: oldSubscribe
      summary: Make a webhook
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              required: [consumerGroup, url, topics]
              properties:
                consumerGroup: {$ref: '#/components/schemas/Name'}
                url: {type: string}
                topics: {type: array, items: {$ref: '#/components/schemas/Topics'}}
                secret: {type: string}
      responses:
        '200':
          description: OK
          content: {application/json: {schema: {$ref: '#/components/schemas/OldAnswer'}}}
        default: {$ref: '#/components/responses/Refusal'}
  /eventmesh/unsubscribe:
    post:
      tags: [old clients]
      operationId: oldUnsubscribe
      summary: Remove it
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              required: [consumerGroup]
              properties: {consumerGroup: {$ref: '#/components/schemas/Name'}}
      responses:
        '200':
          description: OK
          content: {application/json: {schema: {$ref: '#/components/schemas/OldAnswer'}}}
        default: {$ref: '#/components/responses/Refusal'}
  /eventmesh/subscribe/local:
    post:
      tags: [old clients]
      operationId: localSubscribe
      summary: Make a webhook that gets the form of 1.x
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: '#/components/schemas/OldEnrolment'}}}
      responses:
        '200':
          description: OK
          content: {application/json: {schema: {$ref: '#/components/schemas/OldAnswer'}}}
        default: {$ref: '#/components/responses/Refusal'}
  /eventmesh/unsubscribe/local:
    post:
      tags: [old clients]
      operationId: localUnsubscribe
      summary: Remove topics from it
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: '#/components/schemas/OldEnrolment'}}}
      responses:
        '200':
          description: OK
          content: {application/json: {schema: {$ref: '#/components/schemas/OldAnswer'}}}
        default: {$ref: '#/components/responses/Refusal'}
  /:
    post:
      tags: [old clients]
      operationId: form
      summary: Any call of the 1.x SDK
      parameters:
      - name: code
        in: header
        required: true
        schema: {type: integer, enum: [101, 102, 104, 107, 203, 206, 207, 301]}
      requestBody:
        required: true
        content:
          application/x-www-form-urlencoded:
            schema:
              type: object
              properties:
                topic: {type: string}
                content: {type: string}
                msg: {type: string}
                contents: {type: string}
                ttl: {type: string}
                bizseqno: {type: string}
                uniqueid: {type: string}
                extFields: {type: string}
                origtopic: {type: string}
                consumerGroup: {type: string}
                url: {type: string}
      responses:
        '200':
          description: OK
          content: {application/json: {schema: {$ref: '#/components/schemas/OldAnswer'}}}
        default: {$ref: '#/components/responses/FormRefusal'}
  /admin/health:
    get:
      tags: [admin]
      operationId: health
      summary: Liveness
      responses:
        '200':
          description: OK
          content:
            application/json:
              schema:
                type: object
                required: [status, pendingDeliveries]
                properties:
                  status: {enum: [UP, DOWN]}
                  pendingDeliveries: {type: integer}
                  backend:
                    type: object
                    required: [type, status, lag]
                    properties:
                      type: {type: string}
                      status: {enum: [UP, DOWN]}
                      lag: {type: integer}
                      error: {type: string}
        '503':
          description: A log has failed
          content:
            application/json:
              schema:
                type: object
                required: [status, pendingDeliveries]
                properties:
                  status: {enum: [UP, DOWN]}
                  pendingDeliveries: {type: integer}
                  backend:
                    type: object
                    required: [type, status, lag]
                    properties:
                      type: {type: string}
                      status: {enum: [UP, DOWN]}
                      lag: {type: integer}
                      error: {type: string}
        default: {$ref: '#/components/responses/Refusal'}
      security: []
  /admin/ready:
    get:
      tags: [admin]
      operationId: ready
      summary: Whether a publish would be taken
      responses:
        '200':
          description: OK
          content:
            application/json:
              schema:
                type: object
                required: [status]
                properties:
                  status: {enum: [READY, DEGRADED]}
                  refusals:
                    type: array
                    description: The topics that refuse publishes. A 503 has them too
                    items:
                      type: object
                      required: [reason]
                      properties:
                        reason: {enum: [backlog_full, retention_full, disk_full]}
                        tenant: {type: string}
                        topic: {type: string}
                        subscription: {type: string}
        default: {$ref: '#/components/responses/Refusal'}
  /metrics:
    get:
      tags: [admin]
      operationId: metrics
      summary: The metrics, in Prometheus's format
      responses:
        '200': {description: OK, content: {text/plain: {schema: {type: string}}}}
        default: {$ref: '#/components/responses/Refusal'}
  /admin/metrics:
    get:
      tags: [admin]
      operationId: eventMeshMetrics
      summary: EventMesh's eight metrics
      responses:
        '200':
          description: OK
          content:
            application/json:
              schema:
                type: object
                required:
                - publishCount
                - publishFailed
                - rateLimited
                - eventsDispatched
                - ackCount
                - redeliveries
                - dlqCount
                - pendingDeliveries
                properties:
                  publishCount: {type: integer}
                  publishFailed: {type: integer}
                  rateLimited: {type: integer}
                  eventsDispatched: {type: integer}
                  ackCount: {type: integer}
                  redeliveries: {type: integer}
                  dlqCount: {type: integer}
                  pendingDeliveries: {type: integer}
        default: {$ref: '#/components/responses/Refusal'}
  /admin/shards:
    get:
      tags: [admin]
      operationId: shards
      summary: The load of each shard
      responses:
        '200':
          description: OK
          content:
            application/json:
              schema:
                type: array
                items:
                  type: object
                  required: [shard, core, logs, connections, feeds, subscriptions, published, delivered, busySeconds]
                  properties:
                    shard: {type: integer}
                    core: {type: integer}
                    logs: {type: array, items: {type: integer}}
                    connections: {type: integer}
                    feeds: {type: integer}
                    subscriptions: {type: integer}
                    published: {type: integer}
                    delivered: {type: integer}
                    busySeconds: {type: number}
        default: {$ref: '#/components/responses/Refusal'}
  /admin/cluster:
    get:
      tags: [admin]
      operationId: cluster
      summary: The members and the leader
      responses:
        '200':
          description: OK
          content:
            application/json:
              schema:
                type: object
                required: [enabled]
                properties: {enabled: {type: boolean}, members: {type: array, items: {type: object}}}
        default: {$ref: '#/components/responses/Refusal'}
  /admin/cluster/rules:
    get:
      tags: [admin]
      operationId: sharedRules
      summary: The access rules that a cluster shares
      responses:
        '200': {description: OK, content: {application/toml: {schema: {type: string}}}}
        default: {$ref: '#/components/responses/Refusal'}
    put:
      tags: [admin]
      operationId: shareRules
      summary: Replace them, with [[rule]] tables in TOML
      requestBody: {required: true, content: {text/plain: {schema: {type: string}}}}
      responses:
        '200':
          description: OK
          content:
            application/json: {schema: {type: object, required: [status], properties: {status: {const: ok}}}}
        default: {$ref: '#/components/responses/Refusal'}
  /admin/connections:
    get:
      tags: [admin]
      operationId: connections
      summary: The connections of all tenants
      parameters: [{$ref: '#/components/parameters/pageMax'}, {$ref: '#/components/parameters/pageAfter'}]
      responses:
        '200':
          description: OK
          content:
            application/json:
              schema:
                type: array
                items:
                  type: object
                  required: [shard, remote, port, transport, tls, user, tenant, feeds, unsentBytes, ageSeconds]
                  properties:
                    shard: {type: integer}
                    remote: {type: string}
                    proxy: {type: [string, 'null'], description: The trusted proxy that the connection is from}
                    port: {enum: [traffic, admin, a2a]}
                    transport: {enum: [http, sse, websocket]}
                    tls: {type: boolean}
                    user: {type: [string, 'null']}
                    tenant: {type: [string, 'null']}
                    feeds: {type: integer}
                    unsentBytes: {type: integer}
                    ageSeconds: {type: integer}
        default: {$ref: '#/components/responses/Refusal'}
  /admin/topics:
    get:
      tags: [admin]
      operationId: topics
      summary: List topics
      parameters:
      - {$ref: '#/components/parameters/someTopics'}
      - {$ref: '#/components/parameters/tenant'}
      - {$ref: '#/components/parameters/pageMax'}
      - {$ref: '#/components/parameters/pageAfter'}
      responses:
        '200':
          description: OK
          content:
            application/json: {schema: {type: array, items: {$ref: '#/components/schemas/TopicRow'}}}
        default: {$ref: '#/components/responses/Refusal'}
    delete:
      tags: [admin]
      operationId: deleteTopic
      summary: Delete a topic
      parameters: [{$ref: '#/components/parameters/topic'}, {$ref: '#/components/parameters/tenant'}]
      responses:
        '200':
          description: OK
          content:
            application/json: {schema: {type: object, required: [status], properties: {status: {const: ok}}}}
        default: {$ref: '#/components/responses/Refusal'}
  /admin/topic:
    get:
      tags: [admin]
      operationId: topic
      summary: One topic, with the policy in force
      parameters: [{$ref: '#/components/parameters/topic'}, {$ref: '#/components/parameters/tenant'}]
      responses:
        '200':
          description: OK
          content:
            application/json:
              schema:
                allOf:
                - {$ref: '#/components/schemas/TopicRow'}
                - {type: object, required: [policy], properties: {policy: {$ref: '#/components/schemas/Policy'}}}
        default: {$ref: '#/components/responses/Refusal'}
  /admin/subscriptions:
    get:
      tags: [admin]
      operationId: subscriptions
      summary: List subscriptions with their lag
      parameters:
      - {$ref: '#/components/parameters/someTopics'}
      - {$ref: '#/components/parameters/tenant'}
      - {$ref: '#/components/parameters/pageMax'}
      - {$ref: '#/components/parameters/pageAfter'}
      responses:
        '200':
          description: OK
          content:
            application/json:
              schema:
                type: array
                items:
                  type: object
                  required:
                  - subscriptionId
                  - clientId
                  - topic
                  - mode
                  - pattern
                  - group
                  - filter
                  - user
                  - live
                  - offset
                  - lag
                  - backlogBytes
                  - pending
                  - inFlight
                  properties:
                    subscriptionId: {type: [string, 'null']}
                    clientId: {type: [string, 'null']}
                    topic: {type: string}
                    mode: {type: string}
                    pattern: {type: [string, 'null']}
                    group: {type: string}
                    filter: {type: [string, 'null']}
                    user: {type: [string, 'null']}
                    live: {type: boolean}
                    offset: {type: integer}
                    lag: {type: integer}
                    backlogBytes: {type: integer}
                    pending: {type: integer}
                    inFlight: {type: integer}
        default: {$ref: '#/components/responses/Refusal'}
  /admin/subscriptions/seek:
    post:
      tags: [admin]
      operationId: seek
      summary: Move a subscription and its group
      parameters: [{$ref: '#/components/parameters/tenant'}]
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              required: [clientId, topic, start]
              properties:
                clientId: {$ref: '#/components/schemas/Name'}
                topic: {$ref: '#/components/schemas/Topics'}
                start: {$ref: '#/components/schemas/Start'}
      responses:
        '200':
          description: OK
          content:
            application/json: {schema: {type: object, required: [status], properties: {status: {const: ok}}}}
        default: {$ref: '#/components/responses/Refusal'}
  /admin/groups:
    get:
      tags: [admin]
      operationId: groups
      summary: The groups, also those without members
      parameters:
      - {name: topic, in: query, schema: {$ref: '#/components/schemas/Topics'}}
      - {$ref: '#/components/parameters/tenant'}
      - {$ref: '#/components/parameters/pageMax'}
      - {$ref: '#/components/parameters/pageAfter'}
      responses:
        '200':
          description: OK
          content:
            application/json:
              schema:
                type: array
                items:
                  type: object
                  required: [topic, mode, group, clientId, members, filter, maxBacklogBytes, user]
                  properties:
                    topic: {type: string}
                    mode: {enum: [BROADCAST, MULTICAST, LOAD_BALANCE]}
                    group: {type: [string, 'null']}
                    clientId: {type: [string, 'null']}
                    members: {type: integer}
                    filter: {type: [string, 'null']}
                    maxBacklogBytes: {type: [integer, 'null']}
                    user: {type: [string, 'null']}
        default: {$ref: '#/components/responses/Refusal'}
    delete:
      tags: [admin]
      operationId: removeGroup
      summary: Remove a queue group, or the subscription of a clientId, with its backlog
      parameters:
      - {name: topic, in: query, required: true, schema: {$ref: '#/components/schemas/Topics'}}
      - {name: group, in: query, schema: {type: string}}
      - {name: clientId, in: query, schema: {$ref: '#/components/schemas/Name'}}
      - {$ref: '#/components/parameters/tenant'}
      responses:
        '200':
          description: OK
          content:
            application/json: {schema: {type: object, required: [status], properties: {status: {const: ok}}}}
        default: {$ref: '#/components/responses/Refusal'}
  /admin/offsets:
    get:
      tags: [admin]
      operationId: offsets
      summary: How far each client has settled a topic
      parameters:
      - {$ref: '#/components/parameters/topic'}
      - {$ref: '#/components/parameters/tenant'}
      - {$ref: '#/components/parameters/pageMax'}
      - {$ref: '#/components/parameters/pageAfter'}
      responses:
        '200':
          description: OK
          content: {application/json: {schema: {type: object, additionalProperties: {type: integer}}}}
        default: {$ref: '#/components/responses/Refusal'}
  /admin/clients:
    get:
      tags: [admin]
      operationId: clients
      summary: What waits for each of a topic's clients
      parameters:
      - {$ref: '#/components/parameters/topic'}
      - {$ref: '#/components/parameters/tenant'}
      - {$ref: '#/components/parameters/pageMax'}
      - {$ref: '#/components/parameters/pageAfter'}
      responses:
        '200':
          description: OK
          content:
            application/json:
              schema:
                type: array
                items:
                  type: object
                  required: [clientId, pending]
                  properties: {clientId: {type: string}, pending: {type: integer}}
        default: {$ref: '#/components/responses/Refusal'}
  /admin/client/reject:
    post:
      tags: [admin]
      operationId: rejectClient
      summary: Remove all of a client's subscriptions
      parameters: [{$ref: '#/components/parameters/clientId'}, {$ref: '#/components/parameters/tenant'}]
      responses:
        '200':
          description: OK
          content:
            application/json:
              schema:
                type: object
                required: [clientId, removed]
                properties: {clientId: {type: string}, removed: {type: integer}}
        default: {$ref: '#/components/responses/Refusal'}
  /admin/dlq/browse:
    get:
      tags: [admin]
      operationId: browseLetters
      summary: List a topic's dead letters
      parameters:
      - {$ref: '#/components/parameters/topic'}
      - {$ref: '#/components/parameters/letterMax'}
      - {$ref: '#/components/parameters/tenant'}
      - {name: after, in: query, schema: {type: integer, minimum: 0}}
      - {name: full, in: query, description: Events in place of ids, schema: {type: boolean}}
      responses:
        '200':
          description: OK
          content:
            application/json:
              schema: {type: array, items: {anyOf: [{type: string}, {$ref: '#/components/schemas/Event'}]}}
        default: {$ref: '#/components/responses/Refusal'}
  /admin/dlq/replay:
    post:
      tags: [admin]
      operationId: replayLetters
      summary: Give them back to the groups that failed them
      parameters:
      - {$ref: '#/components/parameters/topic'}
      - {$ref: '#/components/parameters/letterMax'}
      - {$ref: '#/components/parameters/tenant'}
      responses:
        '200':
          description: OK
          content:
            application/json:
              schema:
                type: object
                required: [topic, replayed, skipped]
                properties: {topic: {type: string}, replayed: {type: integer}, skipped: {type: integer}}
        default: {$ref: '#/components/responses/Refusal'}
  /admin/ratelimit:
    get:
      tags: [admin]
      operationId: rateLimits
      summary: List rate limits
      parameters:
      - {$ref: '#/components/parameters/someTopics'}
      - {$ref: '#/components/parameters/tenant'}
      - {$ref: '#/components/parameters/pageMax'}
      - {$ref: '#/components/parameters/pageAfter'}
      responses:
        '200':
          description: OK
          content:
            application/json: {schema: {type: array, items: {$ref: '#/components/schemas/RateLimit'}}}
        default: {$ref: '#/components/responses/Refusal'}
    put:
      tags: [admin]
      operationId: putRateLimit
      summary: Set one
      parameters: [{$ref: '#/components/parameters/tenant'}]
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: '#/components/schemas/RateLimit'}}}
      responses:
        '200':
          description: OK
          content:
            application/json: {schema: {type: object, required: [status], properties: {status: {const: ok}}}}
        default: {$ref: '#/components/responses/Refusal'}
    post:
      tags: [admin]
      operationId: postRateLimit
      summary: Set one
      parameters: [{$ref: '#/components/parameters/tenant'}]
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: '#/components/schemas/RateLimit'}}}
      responses:
        '200':
          description: OK
          content:
            application/json: {schema: {type: object, required: [status], properties: {status: {const: ok}}}}
        default: {$ref: '#/components/responses/Refusal'}
    delete:
      tags: [admin]
      operationId: deleteRateLimit
      summary: Remove one
      parameters: [{$ref: '#/components/parameters/topic'}, {$ref: '#/components/parameters/tenant'}]
      responses:
        '200':
          description: OK
          content:
            application/json: {schema: {type: object, required: [removed], properties: {removed: {type: boolean}}}}
        default: {$ref: '#/components/responses/Refusal'}
  /admin/tail:
    get:
      tags: [admin]
      operationId: tail
      summary: A feed with an operator's rights
      parameters:
      - {$ref: '#/components/parameters/topics'}
      - {$ref: '#/components/parameters/subject'}
      - {$ref: '#/components/parameters/filter'}
      - {$ref: '#/components/parameters/partial'}
      - {$ref: '#/components/parameters/subjects'}
      - {$ref: '#/components/parameters/fields'}
      - {$ref: '#/components/parameters/snapshot'}
      - {$ref: '#/components/parameters/history'}
      - {$ref: '#/components/parameters/cursor'}
      - {$ref: '#/components/parameters/conflate'}
      - {$ref: '#/components/parameters/delta'}
      - {$ref: '#/components/parameters/batches'}
      - {$ref: '#/components/parameters/interval'}
      - {$ref: '#/components/parameters/heartbeat'}
      - {$ref: '#/components/parameters/tenant'}
      responses:
        '200': {description: OK, content: {text/event-stream: {schema: {$ref: '#/components/schemas/ServerSentEvent'}}}}
        default: {$ref: '#/components/responses/Refusal'}
  /admin/publish:
    post:
      tags: [admin]
      operationId: adminPublish
      summary: Publish with an operator's rights
      parameters: [{$ref: '#/components/parameters/topic'}, {$ref: '#/components/parameters/tenant'}]
      requestBody:
        required: true
        content:
          application/json: {schema: {$ref: '#/components/schemas/Event'}}
          application/cloudevents+json: {schema: {$ref: '#/components/schemas/Event'}}
      responses:
        '202':
          description: Accepted
          content: {application/json: {schema: {$ref: '#/components/schemas/Receipt'}}}
        default: {$ref: '#/components/responses/Refusal'}
  /admin/connectors:
    get:
      tags: [connectors]
      operationId: connectors
      summary: List connectors
      parameters: [{$ref: '#/components/parameters/tenant'}]
      responses:
        '200':
          description: OK
          content:
            application/json: {schema: {type: array, items: {$ref: '#/components/schemas/Connector'}}}
        default: {$ref: '#/components/responses/Refusal'}
    post:
      tags: [connectors]
      operationId: putConnector
      summary: Make or replace one
      parameters: [{$ref: '#/components/parameters/tenant'}]
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: '#/components/schemas/Connector'}}}
      responses:
        '200':
          description: OK
          content:
            application/json: {schema: {type: object, required: [status], properties: {status: {const: created}}}}
        default: {$ref: '#/components/responses/Refusal'}
    delete:
      tags: [connectors]
      operationId: deleteConnector
      summary: Remove one
      parameters:
      - {$ref: '#/components/parameters/tenant'}
      - {name: id, in: query, required: true, schema: {$ref: '#/components/schemas/Name'}}
      responses:
        '200':
          description: OK
          content:
            application/json:
              schema:
                anyOf:
                - {type: object, required: [status], properties: {status: {const: deleted}}}
                - {type: object, required: [error], properties: {error: {const: not found}}}
        default: {$ref: '#/components/responses/Refusal'}
  /admin/connector-workers:
    get:
      tags: [connectors]
      operationId: workers
      summary: List the live workers
      parameters: [{$ref: '#/components/parameters/tenant'}]
      responses:
        '200':
          description: OK
          content: {application/json: {schema: {type: array, items: {$ref: '#/components/schemas/Worker'}}}}
        default: {$ref: '#/components/responses/Refusal'}
  /admin/connector-workers/register:
    post:
      tags: [connectors]
      operationId: registerWorker
      summary: Announce a worker
      parameters: [{$ref: '#/components/parameters/tenant'}]
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: '#/components/schemas/Worker'}}}
      responses:
        '200':
          description: OK
          content:
            application/json: {schema: {type: object, required: [status], properties: {status: {const: registered}}}}
        default: {$ref: '#/components/responses/Refusal'}
  /admin/connector-workers/heartbeat:
    post:
      tags: [connectors]
      operationId: workerHeartbeat
      summary: Keep it live
      parameters: [{$ref: '#/components/parameters/tenant'}]
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: '#/components/schemas/Worker'}}}
      responses:
        '200':
          description: OK
          content:
            application/json: {schema: {type: object, required: [status], properties: {status: {const: ok}}}}
        default: {$ref: '#/components/responses/Refusal'}
  /admin/connector-workers/leave:
    post:
      tags: [connectors]
      operationId: workerLeaves
      summary: Remove it
      parameters: [{$ref: '#/components/parameters/tenant'}]
      requestBody:
        required: true
        content:
          application/json:
            schema: {type: object, required: [id], properties: {id: {$ref: '#/components/schemas/Name'}}}
      responses:
        '200':
          description: OK
          content:
            application/json: {schema: {type: object, required: [status], properties: {status: {const: left}}}}
        default: {$ref: '#/components/responses/Refusal'}
  /connector/offset:
    get:
      tags: [connectors]
      operationId: connectorOffset
      summary: A connector's offset
      parameters:
      - {$ref: '#/components/parameters/tenant'}
      - name: connectorId
        in: query
        required: true
        schema: {$ref: '#/components/schemas/Name'}
      responses:
        '200':
          description: OK
          content:
            application/json:
              schema:
                type: object
                required: [connectorId, offset]
                properties: {connectorId: {type: string}, offset: {type: string}}
        default: {$ref: '#/components/responses/Refusal'}
    post:
      tags: [connectors]
      operationId: setConnectorOffset
      summary: Store it
      parameters: [{$ref: '#/components/parameters/tenant'}]
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              required: [connectorId, offset]
              properties: {connectorId: {$ref: '#/components/schemas/Name'}, offset: {type: string}}
      responses:
        '200':
          description: OK
          content:
            application/json: {schema: {type: object, required: [status], properties: {status: {const: ok}}}}
        default: {$ref: '#/components/responses/Refusal'}
  /a2a/health:
    get:
      tags: [A2A]
      operationId: gatewayHealth
      summary: Liveness
      responses:
        '200':
          description: OK
          content:
            application/json:
              schema:
                type: object
                required: [status, gatewayId]
                properties: {status: {const: ok}, gatewayId: {type: string}}
        default: {$ref: '#/components/responses/Refusal'}
  /a2a/tasks:
    post:
      tags: [A2A]
      operationId: submitTask
      summary: Give an agent a task
      parameters: [{name: mode, in: query, schema: {enum: [sync, async]}}]
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              required: [targetAgent, message]
              properties:
                targetAgent: {$ref: '#/components/schemas/Segment'}
                message: {type: string}
                parentTaskId: {type: string}
                contextId: {type: string}
                sync: {type: boolean}
      responses:
        '200':
          description: OK
          content:
            application/json:
              schema:
                type: object
                required: [taskId, state]
                properties:
                  taskId: {type: string}
                  state: {$ref: '#/components/schemas/TaskState'}
                  data: {type: string}
                  error: {type: string}
                  errorMessage: {type: string}
        '202':
          description: Accepted
          content:
            application/json:
              schema:
                type: object
                required: [taskId, state]
                properties: {taskId: {type: string}, state: {enum: [SUBMITTED, TIMEOUT]}}
        default: {$ref: '#/components/responses/Refusal'}
    get:
      tags: [A2A]
      operationId: tasks
      summary: List tasks, the newest first
      parameters:
      - {name: state, in: query, schema: {$ref: '#/components/schemas/TaskState'}}
      - name: limit
        in: query
        schema: {type: integer, minimum: 0, maximum: 10000, default: 100}
      - {name: offset, in: query, schema: {type: integer, minimum: 0}}
      responses:
        '200':
          description: OK
          content:
            application/json:
              schema:
                type: object
                required: [tasks, totalListed]
                properties:
                  tasks: {type: array, items: {$ref: '#/components/schemas/Task'}}
                  totalListed: {type: integer}
        default: {$ref: '#/components/responses/Refusal'}
  /a2a/tasks/{id}:
    get:
      tags: [A2A]
      operationId: task
      summary: One task
      parameters: [{$ref: '#/components/parameters/id'}]
      responses:
        '200':
          description: OK
          content: {application/json: {schema: {$ref: '#/components/schemas/Task'}}}
        default: {$ref: '#/components/responses/Refusal'}
    delete:
      tags: [A2A]
      operationId: cancelTask
      summary: Cancel it
      parameters: [{$ref: '#/components/parameters/id'}]
      responses:
        '200':
          description: OK
          content:
            application/json:
              schema:
                type: object
                required: [taskId, state]
                properties: {taskId: {type: string}, state: {const: CANCELLED}}
        default: {$ref: '#/components/responses/Refusal'}
  /a2a/tasks/{id}/wait:
    get:
      tags: [A2A]
      operationId: awaitTask
      summary: Wait for its end
      parameters:
      - {$ref: '#/components/parameters/id'}
      - name: timeout
        in: query
        description: In milliseconds
        schema: {type: integer, minimum: 0, maximum: 600000}
      responses:
        '200':
          description: OK
          content: {application/json: {schema: {$ref: '#/components/schemas/Task'}}}
        '202':
          description: Accepted
          content: {application/json: {schema: {$ref: '#/components/schemas/Task'}}}
        '303':
          description: It has not ended
          content: {application/json: {schema: {$ref: '#/components/schemas/Task'}}}
        default: {$ref: '#/components/responses/Refusal'}
  /a2a/tasks/{id}/stream:
    get:
      tags: [A2A]
      operationId: streamTask
      summary: Follow its progress
      parameters: [{$ref: '#/components/parameters/id'}]
      responses:
        '200': {description: OK, content: {text/event-stream: {schema: {$ref: '#/components/schemas/ServerSentEvent'}}}}
        default: {$ref: '#/components/responses/Refusal'}
  /a2a/cards/card/{org}/{unit}/{agent}:
    post:
      tags: [A2A]
      operationId: putCard
      summary: Store an agent's card
      parameters:
      - {$ref: '#/components/parameters/org'}
      - {$ref: '#/components/parameters/unit'}
      - {$ref: '#/components/parameters/agent'}
      requestBody: {required: true, content: {application/json: {schema: {type: object}}}}
      responses: {'204': {description: Done}, default: {$ref: '#/components/responses/Refusal'}}
    get:
      tags: [A2A]
      operationId: card
      summary: That card
      parameters:
      - {$ref: '#/components/parameters/org'}
      - {$ref: '#/components/parameters/unit'}
      - {$ref: '#/components/parameters/agent'}
      responses:
        '200': {description: OK, content: {application/json: {schema: {type: object}}}}
        default: {$ref: '#/components/responses/Refusal'}
    delete:
      tags: [A2A]
      operationId: deleteCard
      summary: Remove it
      parameters:
      - {$ref: '#/components/parameters/org'}
      - {$ref: '#/components/parameters/unit'}
      - {$ref: '#/components/parameters/agent'}
      responses: {'204': {description: Done}, default: {$ref: '#/components/responses/Refusal'}}
  /a2a/cards/list:
    get:
      tags: [A2A]
      operationId: cards
      summary: List cards
      responses:
        '200':
          description: OK
          content:
            application/json: {schema: {type: array, items: {$ref: '#/components/schemas/CardRow'}}}
        default: {$ref: '#/components/responses/Refusal'}
  /a2a/agents:
    get:
      tags: [A2A]
      operationId: agents
      summary: List cards
      responses:
        '200':
          description: OK
          content:
            application/json: {schema: {type: array, items: {$ref: '#/components/schemas/CardRow'}}}
        default: {$ref: '#/components/responses/Refusal'}
  /a2a/heartbeat:
    post:
      tags: [A2A]
      operationId: cardHeartbeat
      summary: Keep a card from lapsing
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              required: [orgId, unitId, agentId]
              properties:
                orgId: {$ref: '#/components/schemas/Segment'}
                unitId: {$ref: '#/components/schemas/Segment'}
                agentId: {$ref: '#/components/schemas/Segment'}
      responses:
        '200':
          description: OK
          content:
            application/json:
              schema: {type: object, required: [ok], properties: {ok: {type: boolean}, error: {type: string}}}
        default: {$ref: '#/components/responses/Refusal'}
  /a2a/agents/{agent}/.well-known/agent-card.json:
    get:
      tags: [A2A]
      operationId: publicCard
      summary: The card for clients of A2A 1.0
      parameters: [{$ref: '#/components/parameters/agent'}]
      responses:
        '200':
          description: OK
          content:
            application/json:
              schema:
                type: object
                required: [name, supportedInterfaces]
                properties: {name: {type: string}, supportedInterfaces: {type: array, items: {type: object}}}
        default: {$ref: '#/components/responses/Refusal'}
  /a2a/agents/{agent}:
    post:
      tags: [A2A]
      operationId: rpc
      summary: A2A 1.0 over JSON-RPC
      parameters: [{$ref: '#/components/parameters/agent'}]
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              required: [jsonrpc, id, method]
              properties:
                jsonrpc: {const: '2.0'}
                id: {type: [string, integer]}
                method:
                  enum: [SendMessage, SendStreamingMessage, GetTask, CancelTask, ListTasks, SubscribeToTask]
                params: {type: object}
      responses:
        '200':
          description: OK
          content:
            application/json: {schema: {$ref: '#/components/schemas/RpcResponse'}}
            text/event-stream: {schema: {$ref: '#/components/schemas/ServerSentEvent'}}
        default: {$ref: '#/components/responses/RpcRefusal'}
  /openapi.json:
    get:
      tags: [descriptions]
      operationId: openApi
      summary: This description, with the routes of the port that is asked
      responses:
        '200': {description: OK, content: {application/json: {schema: {type: object}}}}
        default: {$ref: '#/components/responses/Refusal'}
  /asyncapi.json:
    get:
      tags: [descriptions]
      operationId: asyncApi
      summary: The description of /ws
      responses:
        '200': {description: OK, content: {application/json: {schema: {type: object}}}}
        default: {$ref: '#/components/responses/Refusal'}
components:
  securitySchemes:
    bearer: {type: http, scheme: bearer}
    basic: {type: http, scheme: basic}
    query: {type: apiKey, in: query, name: access_token}
  parameters:
    topic: {name: topic, in: query, required: true, schema: {$ref: '#/components/schemas/Topic'}}
    topics: {name: topic, in: query, required: true, schema: {$ref: '#/components/schemas/Topics'}}
    someTopics: {name: topic, in: query, schema: {$ref: '#/components/schemas/Topics'}}
    clientId: {name: clientId, in: query, required: true, schema: {$ref: '#/components/schemas/Name'}}
    lite: {name: lite, in: query, required: true, schema: {$ref: '#/components/schemas/Name'}}
    pollMax: {name: max, in: query, schema: {type: integer, minimum: 1, maximum: 10000, default: 100}}
    pollTimeout:
      name: timeoutMs
      in: query
      schema: {type: integer, minimum: 0, maximum: 600000, default: 1000}
    subject: {name: subject, in: query, description: A subject or a pattern, schema: {type: string}}
    filter: {name: filter, in: query, description: CloudEvents SQL, schema: {type: string}}
    snapshot: {name: snapshot, in: query, schema: {type: boolean}}
    history: {name: history, in: query, schema: {type: integer, minimum: 0, maximum: 2147483647}}
    cursor:
      name: after
      in: query
      description: A cursor. The header Last-Event-ID overrides it
      schema: {type: string}
    subjects: {name: subjects, in: query, description: 'Subjects and patterns, with commas between them', schema: {type: string}}
    fields: {name: fields, in: query, description: 'The members of data to send, with commas between them', schema: {type: string}}
    delta: {name: delta, in: query, schema: {type: boolean}}
    batches: {name: batches, in: query, schema: {type: boolean}}
    conflate: {name: conflate, in: query, schema: {type: boolean}}
    interval:
      name: interval
      in: query
      description: In milliseconds
      schema: {type: integer, minimum: 0, maximum: 86400000}
    heartbeat:
      name: heartbeat
      in: query
      description: In milliseconds
      schema: {type: integer, minimum: 100, maximum: 86400000}
    partial:
      name: partial
      in: query
      description: Takes a snapshot from which subjects were dropped for lack of room
      schema: {type: boolean}
    tenant: {name: tenant, in: query, schema: {type: string, pattern: '^[A-Za-z0-9_-]{0,64}$'}}
    pageMax: {name: max, in: query, schema: {type: integer, minimum: 1, maximum: 1000}}
    pageAfter:
      name: after
      in: query
      description: The header Next-After of the page before
      schema: {type: string}
    letterMax:
      name: max
      in: query
      schema: {type: integer, minimum: 0, maximum: 100000, default: 100}
    id: {name: id, in: path, required: true, schema: {type: string}}
    org: {name: org, in: path, required: true, schema: {$ref: '#/components/schemas/Segment'}}
    unit: {name: unit, in: path, required: true, schema: {$ref: '#/components/schemas/Segment'}}
    agent: {name: agent, in: path, required: true, schema: {$ref: '#/components/schemas/Segment'}}
  responses:
    Refusal:
      description: >-
        A refusal. `docs/api.md` lists the codes. Any request that would make the broker hold memory can
        get 429 `memory_limit`, if its user holds too much of `millrace.memory.max` already
      content: {application/json: {schema: {$ref: '#/components/schemas/Error'}}}
    FormRefusal:
      description: A denial, or a request that is not HTTP
      content:
        application/json:
          schema: {anyOf: [{$ref: '#/components/schemas/OldAnswer'}, {$ref: '#/components/schemas/Error'}]}
    RpcRefusal:
      description: A failed access check, or a request that is not HTTP
      content:
        application/json:
          schema:
            anyOf: [{$ref: '#/components/schemas/RpcResponse'}, {$ref: '#/components/schemas/Error'}]
  schemas:
    Name:
      type: string
      minLength: 1
      maxLength: 249
      description: Up to 249 bytes without control characters
      examples: [billing]
    Topic:
      type: string
      minLength: 1
      description: Up to 249 bytes without control characters, * or >
      examples: [sales]
    Topics:
      type: string
      minLength: 1
      description: A topic, or a pattern such as fx/* or fx/>
      examples: [sales]
    Filter:
      type: [string, object, array]
      description: CloudEvents SQL, or filters of the CloudEvents Subscriptions API
    Start:
      type: [string, integer]
      description: earliest, latest, the first offset wanted, or an RFC 3339 time
    Event:
      type: object
      description: A CloudEvent
      required: [specversion, id, source, type]
      properties:
        specversion: {enum: ['1.0', '0.3']}
        id: {type: string, minLength: 1}
        source: {type: string, minLength: 1}
        type: {type: string, minLength: 1}
        subject: {type: string}
        time: {type: string}
        datacontenttype: {type: string}
        dataschema: {type: string}
        data: {}
        data_base64: {type: string}
      additionalProperties: {type: [string, integer, boolean]}
      examples: [{specversion: '1.0', id: a1, source: /till/4, type: sale, data: {cents: 250}}]
    Subscription:
      type: object
      required: [clientId, topic, mode]
      properties:
        clientId: {$ref: '#/components/schemas/Name'}
        topic: {$ref: '#/components/schemas/Topics'}
        mode: {enum: [BROADCAST, MULTICAST, LOAD_BALANCE, LOAD_BALANCE_STICKY]}
        group: {type: string}
        exclusive: {type: boolean}
        ordered: {type: boolean}
        filter: {$ref: '#/components/schemas/Filter'}
        start: {$ref: '#/components/schemas/Start'}
        ackTimeoutMs: {type: integer, minimum: 1, maximum: 43200000}
        maxAttempts: {type: integer, minimum: 0, maximum: 2147483647}
        maxInFlight: {type: integer, minimum: 1, maximum: 100000}
        respectTtl: {type: boolean}
        maxBacklogBytes: {type: integer, minimum: 1}
        overflow: {enum: [reject, drop-oldest]}
    Unsubscription:
      type: object
      required: [clientId]
      properties:
        clientId: {$ref: '#/components/schemas/Name'}
        topic: {$ref: '#/components/schemas/Topics'}
    Ack:
      type: object
      description: One id or several
      properties:
        deliveryId: {type: string}
        deliveryIds: {type: array, items: {type: string}}
        attempt: {type: integer, description: It may be given, but an ack from any attempt counts}
    Nack:
      type: object
      required: [deliveryId]
      properties:
        deliveryId: {type: string}
        delayMs: {type: integer, minimum: 0, maximum: 604800000}
        requeue: {type: boolean}
        attempt: {$ref: '#/components/schemas/Attempt'}
    Extend:
      type: object
      required: [deliveryId]
      properties:
        deliveryId: {type: string}
        timeoutMs: {type: integer, minimum: 1, maximum: 43200000}
        attempt: {$ref: '#/components/schemas/Attempt'}
    Attempt:
      type: integer
      minimum: 1
      maximum: 4294967295
      description: That of the delivery. If another attempt has begun, the request is refused
    Reply:
      type: object
      required: [correlationId, event]
      properties:
        correlationId: {$ref: '#/components/schemas/Name'}
        event: {$ref: '#/components/schemas/Event'}
    Delivery:
      type: object
      required: [deliveryId, topic, offset, attempt, event]
      properties:
        deliveryId: {type: string}
        topic: {type: string}
        offset: {type: integer}
        partition: {type: integer}
        attempt: {type: integer}
        event: {$ref: '#/components/schemas/Event'}
    Error:
      type: object
      required: [error, code]
      properties:
        error: {type: string, description: For people}
        code: {type: string, description: For programs}
    ServerSentEvent:
      type: object
      description: Each event of a stream. Its data is JSON
      properties: {event: {type: string}, id: {type: string}, data: {type: string}}
    Receipt:
      type: object
      description: With a backend as the store, it has partition in place of cursor
      required: [status]
      properties:
        status: {const: accepted}
        offset: {type: integer}
        cursor: {type: string}
        partition: {type: integer}
        count: {type: integer}
        duplicates: {type: integer}
        duplicate: {type: boolean}
    RateLimit:
      type: object
      required: [topic]
      properties:
        topic: {$ref: '#/components/schemas/Topic'}
        capacity: {type: integer, minimum: 0, maximum: 1125899906842624}
        rate: {type: number, minimum: 0}
    TopicRow:
      type: object
      required: [topic, log, shard, head, bytes, subscriptions, rateLimit]
      properties:
        topic: {type: string}
        log: {type: integer}
        shard: {type: integer}
        head: {type: integer}
        bytes: {type: integer}
        subscriptions: {type: integer}
        rateLimit:
          type: [object, 'null']
          required: [capacity, rate]
          properties: {capacity: {type: integer}, rate: {type: number}}
    Policy:
      type: object
      description: The values in force, under the names and in the forms of the policy file
      required: [match, tenant, storage, sync, retention_size, retention_age, snapshot, snapshot_size, history, dedup_window]
      properties:
        match: {type: [string, 'null'], description: Null if no table matches the topic, examples: ['quotes/>']}
        tenant: {type: [string, 'null']}
        storage: {enum: [disk, memory]}
        sync: {type: [string, 'null'], description: Null in memory, examples: [always, 1s]}
        retention_size: {type: string, examples: [2GiB]}
        retention_age: {type: string, examples: [1h]}
        snapshot: {enum: [last, none]}
        snapshot_size: {type: string, examples: [256MiB]}
        history: {type: integer}
        dedup_window: {type: string, examples: ['0', 10m]}
    Agent:
      type: object
      required: [agentId]
      properties: {agentId: {$ref: '#/components/schemas/Name'}}
    Chunk:
      type: object
      properties:
        seq: {type: integer}
        chunk: {type: [string, 'null']}
        done: {type: boolean}
        error: {type: [string, 'null']}
        eventType: {type: [string, 'null']}
        meta: {type: [object, 'null']}
    OldMessage:
      type: object
      required: [topic]
      properties:
        topic: {$ref: '#/components/schemas/Topic'}
        content: {type: string}
        bizSeqNo: {type: string}
        uniqueId: {type: string}
    OldEnrolment:
      type: object
      required: [consumerGroup, url, topic]
      properties:
        consumerGroup: {$ref: '#/components/schemas/Name'}
        url: {type: string}
        topic:
          type: array
          items:
            anyOf:
            - {$ref: '#/components/schemas/Topics'}
            - type: object
              required: [topic]
              properties:
                topic: {$ref: '#/components/schemas/Topics'}
                mode: {enum: [CLUSTERING, BROADCASTING]}
                type: {enum: [ASYNC, SYNC]}
    OldAnswer:
      type: object
      required: [retCode, retMsg, resTime]
      properties:
        retCode: {type: integer}
        retMsg: {type: string}
        resTime: {type: integer}
        status: {const: ok}
        removed: {type: integer}
    Connector:
      type: object
      required: [id]
      properties:
        id: {$ref: '#/components/schemas/Name'}
        className: {type: [string, 'null']}
        sinkClass: {type: [string, 'null']}
        mode: {type: [string, 'null'], description: 'source, sink or both'}
        topic: {type: [string, 'null']}
        clientId: {type: [string, 'null']}
        config: {type: object, additionalProperties: {type: string}, writeOnly: true}
        owner: {type: [string, 'null'], readOnly: true}
    Worker:
      type: object
      required: [id, address]
      properties:
        id: {$ref: '#/components/schemas/Name'}
        address: {type: string, description: 'host:port'}
    TaskState: {enum: [SUBMITTED, WORKING, COMPLETED, FAILED, CANCELLED]}
    Task:
      type: object
      required: [taskId, state, targetAgent, createdAt]
      properties:
        taskId: {type: string}
        state: {$ref: '#/components/schemas/TaskState'}
        targetAgent: {type: string}
        createdAt: {type: integer}
        updatedAt: {type: integer}
        parentTaskId: {type: string}
        contextId: {type: string}
        output: {type: string}
        result: {type: string}
        error: {type: string}
        hint: {type: string}
    Segment: {type: string, pattern: '^[A-Za-z0-9._-]{1,128}$', examples: [echo]}
    CardRow:
      type: object
      required: [namespace, id, name, version, description, status]
      properties:
        namespace: {type: string}
        id: {type: string}
        name: {type: string}
        version: {type: [string, 'null']}
        description: {type: [string, 'null']}
        status: {type: string}
    RpcResponse:
      type: object
      required: [jsonrpc, id]
      properties:
        jsonrpc: {const: '2.0'}
        id: {type: [string, number, 'null']}
        result: {type: object}
        error:
          type: object
          required: [code, message]
          properties: {code: {type: integer}, message: {type: string}}
