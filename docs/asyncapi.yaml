asyncapi: 3.0.0
info:
  title: Millrace's WebSocket
  version: '1'
  description: One JSON object in each text message. Requests may be pipelined.
  license: {name: Apache-2.0}
defaultContentType: application/json
servers: {traffic: {host: 'localhost:10105', protocol: ws}}
channels:
  ws:
    address: /ws
    bindings: {ws: {method: GET, query: {type: object, properties: {access_token: {type: string}}}}}
    messages:
      publish:
        summary: Stores an event, or a batch of them
        payload:
          type: object
          required: [op, topic]
          properties:
            op: {const: publish}
            id:
              type: integer
              description: The answer repeats it. Without one, only a failure is answered
            topic: {$ref: '#/components/schemas/Topic'}
            event: {$ref: '#/components/schemas/Event'}
            events: {type: array, minItems: 1, items: {$ref: '#/components/schemas/Event'}, description: In place of event}
      feed:
        summary: Follows events without acks
        payload:
          type: object
          required: [op, id, topic]
          properties:
            op: {const: feed}
            id: {type: integer, description: Names the feed}
            topic: {$ref: '#/components/schemas/Topics'}
            subject: {type: string}
            subjects: {$ref: '#/components/schemas/List'}
            fields: {$ref: '#/components/schemas/List'}
            delta: {type: boolean}
            batches: {type: boolean}
            filter: {$ref: '#/components/schemas/Filter'}
            snapshot: {type: boolean}
            partial: {type: boolean}
            history: {type: integer, minimum: 0, maximum: 2147483647}
            after: {type: string, description: A cursor}
            conflate: {type: boolean}
            interval: {type: integer, minimum: 0, maximum: 86400000}
            heartbeat: {type: integer, minimum: 100, maximum: 86400000}
      update:
        summary: Changes a feed's subjects or its interval
        payload:
          type: object
          required: [op, feed]
          properties:
            op: {const: update}
            id:
              type: integer
              description: The answer repeats it. Without one, only a failure is answered
            feed: {type: integer}
            add: {$ref: '#/components/schemas/List'}
            remove: {$ref: '#/components/schemas/List'}
            interval: {type: integer, minimum: 0, maximum: 86400000}
      demand:
        summary: Asks which subjects of a topic have readers
        payload:
          type: object
          required: [op, id, topic]
          properties:
            op: {const: demand}
            id: {type: integer, description: Names the demand}
            topic: {$ref: '#/components/schemas/Topic'}
      will:
        summary: Leaves an event, to be published when the connection has ended
        payload:
          type: object
          required: [op, topic, event]
          properties:
            op: {const: will}
            id:
              type: integer
              description: The answer repeats it. Without one, only a failure is answered
            topic: {$ref: '#/components/schemas/Topic'}
            event: {$ref: '#/components/schemas/Event'}
            stale: {type: boolean}
            heartbeat: {type: integer, minimum: 100, maximum: 86400000}
      withdraw:
        summary: Removes the connection's wills for a topic
        payload:
          type: object
          required: [op, topic]
          properties:
            op: {const: withdraw}
            id:
              type: integer
              description: The answer repeats it. Without one, only a failure is answered
            topic: {$ref: '#/components/schemas/Topic'}
      cancel:
        summary: Ends a feed or a demand
        payload:
          type: object
          required: [op, feed]
          properties:
            op: {const: cancel}
            id:
              type: integer
              description: The answer repeats it. Without one, only a failure is answered
            feed: {type: integer}
      subscribe:
        summary: Makes a subscription, and starts its client's deliveries
        payload:
          allOf:
          - {$ref: '#/components/schemas/Subscription'}
          - type: object
            required: [op]
            properties:
              op: {const: subscribe}
              id:
                type: integer
                description: The answer repeats it. Without one, only a failure is answered
      unsubscribe:
        summary: Removes subscriptions
        payload:
          allOf:
          - {$ref: '#/components/schemas/Unsubscription'}
          - type: object
            required: [op]
            properties:
              op: {const: unsubscribe}
              id:
                type: integer
                description: The answer repeats it. Without one, only a failure is answered
      ack:
        summary: Settles deliveries
        payload:
          allOf:
          - {$ref: '#/components/schemas/Ack'}
          - type: object
            required: [op]
            properties:
              op: {const: ack}
              id:
                type: integer
                description: The answer repeats it. Without one, only a failure is answered
      nack:
        summary: Gives a delivery back
        payload:
          allOf:
          - {$ref: '#/components/schemas/Nack'}
          - type: object
            required: [op]
            properties:
              op: {const: nack}
              id:
                type: integer
                description: The answer repeats it. Without one, only a failure is answered
      extend:
        summary: Asks for more time for a delivery
        payload:
          allOf:
          - {$ref: '#/components/schemas/Extend'}
          - type: object
            required: [op]
            properties:
              op: {const: extend}
              id:
                type: integer
                description: The answer repeats it. Without one, only a failure is answered
      request:
        summary: Publishes an event; the ok has the reply
        payload:
          type: object
          required: [op, id, topic, event]
          properties:
            op: {const: request}
            id: {type: integer}
            topic: {$ref: '#/components/schemas/Topic'}
            event: {$ref: '#/components/schemas/Event'}
            timeoutMs: {type: integer, minimum: 0, maximum: 3600000}
      reply:
        summary: Answers a request
        payload:
          allOf:
          - {$ref: '#/components/schemas/Reply'}
          - type: object
            required: [op]
            properties:
              op: {const: reply}
              id:
                type: integer
                description: The answer repeats it. Without one, only a failure is answered
      auth:
        summary: Replaces the credential
        payload:
          type: object
          required: [op, token]
          properties:
            op: {const: auth}
            id:
              type: integer
              description: The answer repeats it. Without one, only a failure is answered
            token: {type: string}
      ok:
        summary: A request has succeeded
        payload:
          type: object
          required: [op, id]
          properties:
            op: {const: ok}
            id: {type: integer}
            offset: {type: integer}
            cursor: {type: string}
            partition: {type: integer}
            duplicate: {type: boolean}
            subscriptionId: {type: string}
            instanceUrl: {type: string}
            removed: {type: boolean}
            count: {type: integer}
            event: {$ref: '#/components/schemas/Event'}
      error:
        summary: A request has failed, or a feed has ended
        payload:
          allOf:
          - {$ref: '#/components/schemas/Error'}
          - type: object
            required: [op]
            properties: {op: {const: error}, id: {type: integer}, feed: {type: integer}}
      event:
        summary: One of a feed's events
        payload:
          type: object
          required: [op, feed, topic, offset, cursor, event]
          properties:
            op: {const: event}
            feed: {type: integer}
            topic: {type: string}
            offset: {type: integer}
            partition: {type: integer}
            cursor: {type: string}
            kind: {enum: [snapshot, history, recovered]}
            event: {$ref: '#/components/schemas/Event'}
      live:
        summary: A feed has reached the present
        payload:
          type: object
          required: [op, feed, cursor]
          properties: {op: {const: live}, feed: {type: integer}, cursor: {type: string}}
      position:
        summary: Where a feed on a pattern can be resumed
        payload:
          type: object
          required: [op, feed, cursor]
          properties: {op: {const: position}, feed: {type: integer}, cursor: {type: string}}
      heartbeat:
        summary: A feed is quiet
        payload:
          type: object
          required: [op, feed, cursor]
          properties: {op: {const: heartbeat}, feed: {type: integer}, cursor: {type: string}}
      stale:
        summary: The backend is away or its mirror is behind; nothing is current until the next live
        payload:
          type: object
          required: [op, feed, reason]
          properties: {op: {const: stale}, feed: {type: integer}, reason: {enum: [backend]}}
      resync:
        summary: Discard what this feed has brought; a snapshot follows
        payload:
          type: object
          required: [op, feed, reason]
          properties:
            op: {const: resync}
            feed: {type: integer}
            reason: {enum: [retention, other_history, mid_snapshot, rights_changed, topic_deleted, subject_expired]}
      wanted:
        summary: A subject or a pattern has readers
        payload:
          type: object
          required: [op, topic, subject]
          properties: {op: {const: wanted}, topic: {type: string}, subject: {type: string}}
      unwanted:
        summary: It has had none for a second
        payload:
          type: object
          required: [op, topic, subject]
          properties: {op: {const: unwanted}, topic: {type: string}, subject: {type: string}}
      delivery:
        summary: An event to ack
        payload:
          allOf:
          - {$ref: '#/components/schemas/Delivery'}
          - {type: object, required: [op], properties: {op: {const: delivery}}}
      expiring:
        summary: The token ends soon
        payload:
          type: object
          required: [op, expiresInMs]
          properties: {op: {const: expiring}, expiresInMs: {type: integer}}
operations:
  takeRequests:
    action: receive
    summary: What clients send
    channel: {$ref: '#/channels/ws'}
    messages:
    - {$ref: '#/channels/ws/messages/publish'}
    - {$ref: '#/channels/ws/messages/feed'}
    - {$ref: '#/channels/ws/messages/update'}
    - {$ref: '#/channels/ws/messages/demand'}
    - {$ref: '#/channels/ws/messages/will'}
    - {$ref: '#/channels/ws/messages/withdraw'}
    - {$ref: '#/channels/ws/messages/cancel'}
    - {$ref: '#/channels/ws/messages/subscribe'}
    - {$ref: '#/channels/ws/messages/unsubscribe'}
    - {$ref: '#/channels/ws/messages/ack'}
    - {$ref: '#/channels/ws/messages/nack'}
    - {$ref: '#/channels/ws/messages/extend'}
    - {$ref: '#/channels/ws/messages/request'}
    - {$ref: '#/channels/ws/messages/reply'}
    - {$ref: '#/channels/ws/messages/auth'}
  tell:
    action: send
    summary: What the broker sends
    channel: {$ref: '#/channels/ws'}
    messages:
    - {$ref: '#/channels/ws/messages/ok'}
    - {$ref: '#/channels/ws/messages/error'}
    - {$ref: '#/channels/ws/messages/event'}
    - {$ref: '#/channels/ws/messages/live'}
    - {$ref: '#/channels/ws/messages/position'}
    - {$ref: '#/channels/ws/messages/heartbeat'}
    - {$ref: '#/channels/ws/messages/wanted'}
    - {$ref: '#/channels/ws/messages/unwanted'}
    - {$ref: '#/channels/ws/messages/stale'}
    - {$ref: '#/channels/ws/messages/resync'}
    - {$ref: '#/channels/ws/messages/delivery'}
    - {$ref: '#/channels/ws/messages/expiring'}
components:
  schemas:
    List:
      description: Strings, or one string with commas between its items
      oneOf: [{type: array, items: {type: string}}, {type: string}]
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
