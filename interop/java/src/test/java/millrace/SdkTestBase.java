package millrace;

import static org.junit.jupiter.api.Assertions.assertNotNull;

import java.nio.file.Path;
import java.util.ArrayDeque;
import java.util.Deque;
import java.util.List;
import java.util.Optional;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.LinkedBlockingQueue;
import java.util.concurrent.TimeUnit;
import org.apache.eventmesh.client.grpc.config.EventMeshGrpcClientConfig;
import org.apache.eventmesh.client.grpc.consumer.EventMeshGrpcConsumer;
import org.apache.eventmesh.client.grpc.consumer.ReceiveMsgHook;
import org.apache.eventmesh.client.grpc.producer.EventMeshGrpcProducer;
import org.apache.eventmesh.common.enums.EventMeshProtocolType;
import org.apache.eventmesh.common.protocol.SubscriptionItem;
import org.apache.eventmesh.common.protocol.SubscriptionMode;
import org.apache.eventmesh.common.protocol.SubscriptionType;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.io.TempDir;

/** Gives each test a broker of its own, and ends all that the test has started. */
abstract class SdkTestBase {
  static final String TOPIC = "orders";
  static final String USER = "the-user";
  static final String PASSWORD = "the-password";
  static final long TIMEOUT_MS = Broker.TIMEOUT.toMillis();
  static final List<SubscriptionItem> ITEMS =
      List.of(new SubscriptionItem(TOPIC, SubscriptionMode.CLUSTERING, SubscriptionType.ASYNC));

  /** Returns a reply, if it has one. */
  interface Listener {
    Optional<Object> handle(Object message) throws Exception;
  }

  final Deque<AutoCloseable> started = new ArrayDeque<>();
  @TempDir Path folder;
  Broker broker;

  static <T> T next(BlockingQueue<T> queue) throws InterruptedException {
    var next = queue.poll(TIMEOUT_MS, TimeUnit.MILLISECONDS);
    assertNotNull(next, "nothing came");
    return next;
  }

  /** An event whose data is its id. {@code members} begins with a comma, or is empty. */
  static String event(Object id, String members) {
    return "{\"specversion\":\"1.0\",\"id\":\"%s\",\"type\":\"t\",\"data\":\"%s\"%s%s}"
        .formatted(id, id, members.contains("source") ? "" : ",\"source\":\"/s\"", members);
  }

  @AfterEach
  void stopAll() throws Exception {
    while (!started.isEmpty()) {
      started.pop().close();
    }
  }

  void start(String... settings) throws Exception {
    broker = new Broker(folder, settings);
    started.push(broker::stop);
  }

  Receiver receiver(Integer... retCodes) throws Exception {
    var receiver = new Receiver(retCodes);
    started.push(receiver::stop);
    return receiver;
  }

  EventMeshGrpcProducer grpcProducer() throws Exception {
    var producer = new EventMeshGrpcProducer(grpcConfig());
    started.push(producer);
    return producer;
  }

  EventMeshGrpcConsumer grpcConsumer() throws Exception {
    var consumer = new EventMeshGrpcConsumer(grpcConfig());
    consumer.init();
    started.push(() -> consumer.getChannel().shutdownNow());
    started.push(consumer);
    return consumer;
  }

  EventMeshGrpcConsumer stream(Kind kind, Listener listener) throws Exception {
    var consumer = grpcConsumer();
    consumer.registerListener(
        new ReceiveMsgHook<Object>() {
          @Override
          public Optional<Object> handle(Object message) throws Exception {
            return listener.handle(message);
          }

          @Override
          public EventMeshProtocolType getProtocolType() {
            return kind.protocol;
          }
        });
    consumer.subscribe(ITEMS);
    Broker.eventually("it has subscribed", () -> broker.metric("millrace_subscriptions") > 0);
    return consumer;
  }

  BlockingQueue<Object> stream(Kind kind) throws Exception {
    var messages = new LinkedBlockingQueue<Object>();
    stream(
        kind,
        message -> {
          messages.add(message);
          return Optional.empty();
        });
    return messages;
  }

  private EventMeshGrpcClientConfig grpcConfig() throws Exception {
    var builder = EventMeshGrpcClientConfig.builder().userName(USER).password(PASSWORD);
    return builder.serverAddr("127.0.0.1").serverPort(broker.port("grpc")).build();
  }
}
