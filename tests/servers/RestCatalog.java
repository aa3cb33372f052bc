import java.net.InetSocketAddress;
import java.util.Map;
import org.apache.hadoop.conf.Configuration;
import org.apache.iceberg.CatalogUtil;
import org.apache.iceberg.rest.RESTCatalogAdapter;
import org.apache.iceberg.rest.RESTCatalogServlet;
import org.eclipse.jetty.server.Server;
import org.eclipse.jetty.servlet.ServletContextHandler;
import org.eclipse.jetty.servlet.ServletHolder;

/** Iceberg's reference REST catalog over SQLite, on loopback. Arguments: a port and a folder. */
public class RestCatalog {
  public static void main(String[] arguments) throws Exception {
    var folder = arguments[1];
    var settings = Map.of(
        "type", "jdbc",
        "uri", "jdbc:sqlite:" + folder + "/catalog.db",
        "clients", "1",
        "warehouse", "file://" + folder + "/warehouse");
    var catalog = CatalogUtil.buildIcebergCatalog("outside", settings, new Configuration());
    var routes = new ServletContextHandler();
    routes.addServlet(new ServletHolder(new RESTCatalogServlet(new RESTCatalogAdapter(catalog))), "/*");
    var server = new Server(new InetSocketAddress("127.0.0.1", Integer.parseInt(arguments[0])));
    server.setHandler(routes);
    server.start();
    server.join();
  }
}
